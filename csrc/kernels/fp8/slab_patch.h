// One thread's part of a slab (fp8.h).
#pragma once

#include "core/access.h"
#include "kernels/fp8/fp8.h"

namespace tigon {

using PatchRow = Pack<uint32_t, kPatchCols / 4>;

template <Fp8 kFormat = Fp8::e4m3>
TIGON_INLINE PatchRow encode_row(const Floats<kPatchCols>& values, float factor) {
  const auto word = [&](int i) {
    return encode<kFormat>(values[i] * factor, values[i + 1] * factor, values[i + 2] * factor,
                           values[i + 3] * factor);
  };
  return {{word(0), word(4)}};
}

// Otherwise zeros. A branch would keep the loads of a patch's rows apart.
TIGON_INLINE PatchRow kept_if(bool keeps, const PatchRow& codes) {
  const uint32_t mask = keeps ? ~0U : 0U;
  return {{codes.values[0] & mask, codes.values[1] & mask}};
}

// Each hexadecimal digit of `choice` names one of the eight bytes, from the lowest.
TIGON_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, choice);
#else
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (choice >> 4 * i & 7U) * 8 & 0xffU) << 8 * i;
  return word;
#endif
}

// Four rows are in a word.
struct SlabPatch {
  using Column = Pack<uint32_t, kSlabRows / 4>;
  Column columns[kPatchCols];

  // Of the PatchRows that row_of(0) to row_of(15) give.
  template <class RowOf>
  static TIGON_INLINE SlabPatch of(const RowOf& row_of) {
    SlabPatch patch;
    TIGON_UNROLL
    for (int quad = 0; quad < kSlabRows / 4; ++quad) {
      const PatchRow rows[] = {row_of(4 * quad), row_of(4 * quad + 1), row_of(4 * quad + 2),
                               row_of(4 * quad + 3)};
      TIGON_UNROLL
      for (int col = 0; col < kPatchCols; col += 2) {
        const uint32_t choice = col % 4 == 0 ? 0x5140U : 0x7362U;
        const uint32_t upper = pick_bytes(rows[0].values[col / 4], rows[1].values[col / 4], choice);
        const uint32_t lower = pick_bytes(rows[2].values[col / 4], rows[3].values[col / 4], choice);
        patch.columns[col].values[quad] = pick_bytes(upper, lower, 0x5410U);
        patch.columns[col + 1].values[quad] = pick_bytes(upper, lower, 0x7632U);
      }
    }
    return patch;
  }

  // On the GPU, the thread with the neighbouring patch must call it too.
  TIGON_INLINE void store(uint8_t* slabs, int64_t slab, int64_t col, int64_t cols) const {
    Column* first = reinterpret_cast<Column*>(slabs) + slab * cols + col;
#ifdef __CUDA_ARCH__
    // The two swap every other column, so that each store fills whole sectors of 32 bytes.
    const bool is_odd = threadIdx.x % 2 != 0;
    const unsigned lanes = 3U << (threadIdx.x & 30U);
    first -= is_odd ? kPatchCols - 1 : 0;
#pragma unroll
    for (int pair = 0; pair < kPatchCols; pair += 2) {
      Column left = columns[pair];
      Column right = columns[pair + 1];
#pragma unroll
      for (int word = 0; word < kSlabRows / 4; ++word) {
        const uint32_t got = __shfl_xor_sync(lanes, is_odd ? left.values[word] : right.values[word], 1);
        left.values[word] = is_odd ? got : left.values[word];
        right.values[word] = is_odd ? right.values[word] : got;
      }
      store_whole(first + pair, left);
      store_whole(first + pair + kPatchCols, right);
    }
#else
    for (int i = 0; i < kPatchCols; ++i) first[i] = columns[i];
#endif
  }
};

}  // namespace tigon
