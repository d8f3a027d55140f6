// One thread's fragment of an FP8 tile (kernels/fp8/fp8.h), which it transposes in registers.
#pragma once

#include "core/access.h"
#include "kernels/fp8/fp8.h"

namespace tigon {

// The casts are tuned to use all their registers on Hopper. Code for other GPUs needs a few more.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr bool kIsSm90Code = true;
#else
constexpr bool kIsSm90Code = false;
#endif

using Fp8FragmentRow = Pack<uint32_t, kFp8FragmentCols / 4>;

template <Fp8 kFormat = Fp8::e4m3>
TIGON_INLINE Fp8FragmentRow encode_row(const Floats<kFp8FragmentCols>& values, float inverse_scale) {
  const auto word = [&](int i) {
    return encode<kFormat>(values[i] * inverse_scale, values[i + 1] * inverse_scale,
                           values[i + 2] * inverse_scale, values[i + 3] * inverse_scale);
  };
  return {{word(0), word(4)}};
}

// Returns the data if it is valid, and zeros otherwise. It uses a mask, because a branch would serialise the
// loads of a fragment's rows.
TIGON_INLINE Fp8FragmentRow zero_unless(bool is_valid, const Fp8FragmentRow& data) {
  const uint32_t mask = is_valid ? ~0U : 0U;
  return {{data.values[0] & mask, data.values[1] & mask}};
}

// Each hexadecimal digit of `selector` chooses one of the eight input bytes, which are numbered from the
// lowest.
TIGON_INLINE uint32_t byte_permute(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __CUDA_ARCH__
  return __byte_perm(low, high, selector);
#else
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (selector >> 4 * i & 7U) * 8 & 0xffU) << 8 * i;
  return word;
#endif
}

// A transposed fragment. Each 32-bit word holds four rows of one column.
struct Fp8Fragment {
  using Column = Pack<uint32_t, kFp8TileRows / 4>;
  Column columns[kFp8FragmentCols];

  // Transposes the rows that row_of(0) to row_of(15) return.
  template <class RowOf>
  static TIGON_INLINE Fp8Fragment of(const RowOf& row_of) {
    Fp8Fragment fragment;
    TIGON_UNROLL
    for (int quad = 0; quad < kFp8TileRows / 4; ++quad) {
      const Fp8FragmentRow rows[] = {row_of(4 * quad), row_of(4 * quad + 1), row_of(4 * quad + 2),
                                     row_of(4 * quad + 3)};
      TIGON_UNROLL
      for (int col = 0; col < kFp8FragmentCols; col += 2) {
        const uint32_t selector = col % 4 == 0 ? 0x5140U : 0x7362U;
        const uint32_t upper = byte_permute(rows[0].values[col / 4], rows[1].values[col / 4], selector);
        const uint32_t lower = byte_permute(rows[2].values[col / 4], rows[3].values[col / 4], selector);
        fragment.columns[col].values[quad] = byte_permute(upper, lower, 0x5410U);
        fragment.columns[col + 1].values[quad] = byte_permute(upper, lower, 0x7632U);
      }
    }
    return fragment;
  }

  // Writes the fragment to the columnwise layout. On the GPU, the threads that hold the tile's neighbouring
  // fragments must call it too. `kStreaming` is for data that is not read soon: its stores leave the cache to
  // the values that it is cast from.
  template <bool kStreaming = false>
  TIGON_INLINE void store(uint8_t* columnwise, int64_t tile, int64_t col, int64_t cols) const {
    Column* first = reinterpret_cast<Column*>(columnwise) + tile * cols + col;
#ifdef __CUDA_ARCH__
    // Only for streaming stores are whole cache lines worth their extra shuffles and registers.
    if (kStreaming && cols % (kLineLanes * kFp8FragmentCols) == 0)
      return store_coalesced<kLineLanes, kStreaming>(*this, first);
    store_coalesced<kSectorLanes, kStreaming>(*this, first);
#else
    for (int i = 0; i < kFp8FragmentCols; ++i) first[i] = columns[i];
#endif
  }

  // Writes the fragment to a plain transpose whose rows are `stride` apart.
  TIGON_INLINE void store_transposed(uint8_t* transpose, int64_t tile, int64_t col, int64_t stride) const {
    TIGON_UNROLL
    for (int i = 0; i < kFp8FragmentCols; ++i)
      store_vectorized(transpose + (col + i) * stride + tile * kFp8TileRows, columns[i]);
  }

#ifdef __CUDA_ARCH__
 private:
  static constexpr int kSectorLanes = 32 / sizeof(Column);
  static constexpr int kLineLanes = 128 / sizeof(Column);

  // Groups of kLanes neighbouring lanes first exchange columns, so that each store of a group writes one
  // contiguous range of memory.
  template <int kLanes, bool kStreaming>
  static TIGON_INLINE void store_coalesced(Fp8Fragment fragment, Column* first) {
    const int lane_in_group = threadIdx.x % kLanes;
    const unsigned lane_mask = ((1U << kLanes) - 1) << (threadIdx.x % 32 - lane_in_group);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
      for (int col = 0; col < kFp8FragmentCols; ++col) {
        if ((col & distance) == 0)
          swap_between_lanes(lane_mask, distance, fragment.columns[col], fragment.columns[col + distance]);
      }
    }
    first -= lane_in_group * (kFp8FragmentCols - 1);
#pragma unroll
    for (int col = 0; col < kFp8FragmentCols; ++col) {
      Column* destination = first + col % kLanes * kFp8FragmentCols + col / kLanes * kLanes;
      const auto& words = fragment.columns[col].values;
      if constexpr (kStreaming) {
        __stcs(reinterpret_cast<uint4*>(destination), {words[0], words[1], words[2], words[3]});
      } else {
        store_vectorized(destination, fragment.columns[col]);
      }
    }
  }

  // Two lanes that are `distance` apart exchange the lower lane's right column for the upper lane's left one.
  static TIGON_INLINE void swap_between_lanes(unsigned lane_mask, int distance, Column& left, Column& right) {
    const bool is_upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int word = 0; word < kFp8TileRows / 4; ++word) {
      const uint32_t received =
          __shfl_xor_sync(lane_mask, is_upper ? left.values[word] : right.values[word], distance);
      left.values[word] = is_upper ? received : left.values[word];
      right.values[word] = is_upper ? right.values[word] : received;
    }
  }
#endif
};

}  // namespace tigon
