// What the sm80 epilogues share. The stages already hold the next tile, so results go from registers straight
// to global memory.
#pragma once

#include "core/access.h"
#include "kernels/matmul/sm80_pipeline.cuh"

namespace tigon::sm80 {

constexpr int kThreadRows = 2 * kAtoms;
using Vector = Pack<uint32_t, 4>;

// The thread's two sums in a row, among the warp's j-th 8 columns.
inline __device__ float2 pair_of(const Sums& sums, int row, int j) {
  return {sums[row / 2][j][row % 2 * 2], sums[row / 2][j][row % 2 * 2 + 1]};
}

// Rounds the sums. Each of four lanes has a pair of every vector, so they transpose them.
template <class T>
__device__ __forceinline__ Vector vector_of(const Sums& sums, int row, int half) {
  Vector vector;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float2 pair = pair_of(sums, row, 4 * half + j);
    vector.values[j] = std::is_same_v<T, BFloat16> ? narrow_pair(pair.x, pair.y)
                                                   : same_bits<uint32_t>(__float22half2_rn(pair));
  }
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if ((j & distance) != 0) continue;
      uint32_t& low = vector.values[j];
      uint32_t& high = vector.values[j + distance];
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
      low = is_upper ? received : low;
      high = is_upper ? high : received;
    }
  }
  return vector;
}

// Starts to bring a tile of a matrix into L2, from column `col` up to `col_end`.
inline __device__ void prefetch_tile(const Matrix& matrix, int64_t row, int rows, int col, int col_end) {
  constexpr int kLineBytes = 128;
  constexpr int kLanesPerRow = kThreads / kTileM;
  const unsigned thread = fresh_thread();
  const int own = thread / kLanesPerRow;
  const int bytes = smaller(kTileN, col_end - col) * static_cast<int>(size_of(matrix.dtype));
  const int own_byte = thread % kLanesPerRow * kLineBytes;
  const char* first = static_cast<const char*>(matrix.block(row + own, col, 1, 1).data) + own_byte;
#pragma unroll
  for (int byte = 0; byte < kTileN * int{sizeof(float)}; byte += kLanesPerRow * kLineBytes) {
    if (own < rows && own_byte + byte < bytes) prefetch_to_l2(first + byte);
  }
}

}  // namespace tigon::sm80
