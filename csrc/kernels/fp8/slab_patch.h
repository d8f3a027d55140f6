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

  // On the GPU, the threads with the slab's neighbouring patches must call it too. Slabs that are `kForLater`
  // are not read soon, so they leave the cache to what they are made from.
  template <bool kForLater = false>
  TIGON_INLINE void store(uint8_t* slabs, int64_t slab, int64_t col, int64_t cols) const {
    Column* first = reinterpret_cast<Column*>(slabs) + slab * cols + col;
#ifdef __CUDA_ARCH__
    // Elsewhere whole lines do not repay their shuffles and registers.
    if (kForLater && cols % (kLineLanes * kPatchCols) == 0)
      return store_among<kLineLanes, kForLater>(*this, first);
    store_among<kSectorLanes, kForLater>(*this, first);
#else
    for (int i = 0; i < kPatchCols; ++i) first[i] = columns[i];
#endif
  }

#ifdef __CUDA_ARCH__
 private:
  static constexpr int kSectorLanes = 32 / sizeof(Column);
  static constexpr int kLineLanes = 128 / sizeof(Column);

  // So many neighbours first swap columns, until each of their stores fills one run of memory.
  template <int kLanes, bool kForLater>
  static TIGON_INLINE void store_among(SlabPatch patch, Column* first) {
    const int place = threadIdx.x % kLanes;
    const unsigned lanes = ((1U << kLanes) - 1) << (threadIdx.x % 32 - place);
#pragma unroll
    for (int apart = 1; apart < kLanes; apart *= 2) {
#pragma unroll
      for (int col = 0; col < kPatchCols; ++col) {
        if ((col & apart) == 0) swap_across(lanes, apart, patch.columns[col], patch.columns[col + apart]);
      }
    }
    first -= place * (kPatchCols - 1);
#pragma unroll
    for (int col = 0; col < kPatchCols; ++col) {
      Column* to = first + col % kLanes * kPatchCols + col / kLanes * kLanes;
      const auto& words = patch.columns[col].values;
      if constexpr (kForLater) {
        __stcs(reinterpret_cast<uint4*>(to), {words[0], words[1], words[2], words[3]});
      } else {
        store_whole(to, patch.columns[col]);
      }
    }
  }

  // Of two lanes that are so far apart, the lower gives its right column for the upper's left.
  static TIGON_INLINE void swap_across(unsigned lanes, int apart, Column& left, Column& right) {
    const bool is_upper = (threadIdx.x & apart) != 0;
#pragma unroll
    for (int word = 0; word < kSlabRows / 4; ++word) {
      const uint32_t got = __shfl_xor_sync(lanes, is_upper ? left.values[word] : right.values[word], apart);
      left.values[word] = is_upper ? got : left.values[word];
      right.values[word] = is_upper ? right.values[word] : got;
    }
  }
#endif
};

}  // namespace tigon
