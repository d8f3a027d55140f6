// Helpers for the sm80 epilogues. Shared memory already holds the next tile's stages, so results go from
// registers straight to global memory.
#pragma once

#include "core/access.h"
#include "kernels/gemm/sm80/pipeline.cuh"

namespace tigon::sm80 {

constexpr int kThreadRows = 2 * kAtoms;
using Vector = Pack<uint32_t, 4>;

// Returns the thread's two accumulators in one row, within the warp's j-th group of 8 columns.
inline __device__ float2 pair_of(const Accumulators& acc, int row, int j) {
  return {acc[row / 2][j][row % 2 * 2], acc[row / 2][j][row % 2 * 2 + 1]};
}

// Rounds the accumulators of kRows rows, starting at `first`. Four lanes each hold one pair of every vector,
// so they transpose them with shuffles. Several rows go together, to hide the latency of the shuffles.
template <class T, int kRows>
__device__ __forceinline__ void round_rows(const Accumulators& acc, int first,
                                           Vector (&vectors)[kThreadRows][2]) {
  const auto word = [&](int i) -> uint32_t& { return vectors[first + i / 8][i / 4 % 2].values[i % 4]; };
#pragma unroll
  for (int i = 0; i < 8 * kRows; ++i) {
    const float2 pair = pair_of(acc, first + i / 8, i % 8);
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

// Prefetches a tile of a matrix into L2, from column `col` up to `col_end`.
inline __device__ void prefetch_tile(const Matrix& matrix, int row, int rows, int col, int col_end) {
  constexpr int kLineBytes = 128;
  constexpr int kLanesPerRow = kThreads / kTileM;
  const unsigned thread = opaque_thread_idx();
  const int thread_row = thread / kLanesPerRow;
  const int element_bytes = static_cast<int>(size_of(matrix.dtype));
  const int bytes = smaller(kTileN, col_end - col) * element_bytes;
  const int thread_byte = thread % kLanesPerRow * kLineBytes;
  const char* first = static_cast<const char*>(matrix.data) +
                      (int64_t{row + thread_row} * static_cast<int>(matrix.stride) + col) * element_bytes +
                      thread_byte;
#pragma unroll
  for (int byte = 0; byte < kTileN * int{sizeof(float)}; byte += kLanesPerRow * kLineBytes) {
    if (thread_row < rows && thread_byte + byte < bytes) prefetch_to_l2(first + byte);
  }
}

}  // namespace tigon::sm80
