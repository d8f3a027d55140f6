// What the sm80 epilogues share. The stages already hold the next tile, so results go from registers straight
// to global memory.
#pragma once

#include "core/access.h"
#include "kernels/gemm/sm80/pipeline.cuh"

namespace tigon::sm80 {

constexpr int kThreadRows = 2 * kAtoms;
using Vector = Pack<uint32_t, 4>;

// The thread's two sums in a row, among the warp's j-th 8 columns.
inline __device__ float2 pair_of(const Sums& sums, int row, int j) {
  return {sums[row / 2][j][row % 2 * 2], sums[row / 2][j][row % 2 * 2 + 1]};
}

// Rounds the sums of kRows rows from `first` on. Each of four lanes has a pair of every vector, so they
// transpose them. Several rows go together, since one alone would wait for each of its shuffles.
template <class T, int kRows>
__device__ __forceinline__ void round_rows(const Sums& sums, int first, Vector (&vectors)[kThreadRows][2]) {
  const auto word = [&](int i) -> uint32_t& { return vectors[first + i / 8][i / 4 % 2].values[i % 4]; };
#pragma unroll
  for (int i = 0; i < 8 * kRows; ++i) {
    const float2 pair = pair_of(sums, first + i / 8, i % 8);
    word(i) = std::is_same_v<T, BFloat16> ? narrow_pair(pair.x, pair.y)
                                          : bit_cast<uint32_t>(__float22half2_rn(pair));
  }
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) {
      if ((i & distance) != 0) continue;
      uint32_t& low = word(i);
      uint32_t& high = word(i + distance);
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
      low = is_upper ? received : low;
      high = is_upper ? high : received;
    }
  }
}

// Starts to bring a tile of a matrix into L2, from column `col` up to `col_end`.
inline __device__ void prefetch_tile(const Matrix& matrix, int row, int rows, int col, int col_end) {
  constexpr int kLineBytes = 128;
  constexpr int kLanesPerRow = kThreads / kTileM;
  const unsigned thread = fresh_thread();
  const int own = thread / kLanesPerRow;
  const int size = static_cast<int>(size_of(matrix.dtype));
  const int bytes = smaller(kTileN, col_end - col) * size;
  const int own_byte = thread % kLanesPerRow * kLineBytes;
  const char* first = static_cast<const char*>(matrix.data) +
                      (int64_t{row + own} * static_cast<int>(matrix.stride) + col) * size + own_byte;
#pragma unroll
  for (int byte = 0; byte < kTileN * int{sizeof(float)}; byte += kLanesPerRow * kLineBytes) {
    if (own < rows && own_byte + byte < bytes) prefetch_to_l2(first + byte);
  }
}

}  // namespace tigon::sm80
