#pragma once

#include "core/matrix.h"
#include "core/sm80.cuh"
#include "kernels/dropout/mask.h"

namespace tigon::lora {

// The side of the square that one ldmatrix loads.
constexpr int kFragment = 16;

// Starts to copy `bytes`, which is 4 or 0, to shared memory. With 0 it writes a zero word.
inline __device__ void cp_async_word(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

// A [kRows, kCols] tile of bf16 in shared memory. Its 16-byte chunks are swizzled, in a pattern that repeats
// every 8 rows, so that ldmatrix has no bank conflicts.
template <int kRows, int kCols>
struct Tile {
  static constexpr int kChunks = kCols / 8;
  static constexpr int kRowBytes = kCols * sizeof(BFloat16);
  static constexpr int kBytes = kRows * kRowBytes;

  uint32_t base;

  static __device__ Tile in(const char* storage) { return {sm80::shared_address(storage)}; }

  __device__ __forceinline__ uint32_t address(unsigned row, unsigned col) const {
    const unsigned swizzle = row / larger(1, 8 / kChunks) % smaller(8, +kChunks);
    return base + row * kRowBytes + (col ^ (swizzle * 8)) * sizeof(BFloat16);
  }

  // The first row that this thread copies, when a group of kThreads shares the copy.
  template <int kThreads>
  static __device__ int thread_row() {
    return threadIdx.x % kThreads / kChunks;
  }

  // Starts to copy the part of `matrix` that begins at (top, left). Whatever lies outside the matrix is zero.
  // `source_row` lets the threads permute rows as they copy them.
  template <int kThreads>
  __device__ __forceinline__ void copy(const Matrix& matrix, int top, int left,
                                       int source_row = thread_row<kThreads>()) const {
    constexpr int kRowsAtOnce = kThreads / kChunks;
    if (kRows < kRowsAtOnce && thread_row<kThreads>() >= kRows) return;
    const int col = threadIdx.x % kChunks * 8;
    const BFloat16* from = matrix.at<BFloat16>(top + source_row, left + col);
    const int rows_inside =
        left + col < static_cast<int>(matrix.cols) ? static_cast<int>(matrix.rows) - top - source_row : 0;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce, from += kRowsAtOnce * matrix.stride)
      sm80::cp_async(address(thread_row<kThreads>() + row % 8, col) + row / 8 * 8 * kRowBytes, from,
                     row < rows_inside);
  }

  // Loads an MMA's A operand from a tile that is [M, K], or [K, M] if it is transposed.
  template <bool kTransposed>
  __device__ __forceinline__ void load_a(uint32_t (&a)[4], int m, int k) const {
    load<kTransposed>(a, m + threadIdx.x / 8 % 2 * 8, k + threadIdx.x / 16 % 2 * 8);
  }

  // Loads the B operands of two MMAs from a tile that is [N, K], or [K, N] if it is transposed.
  template <bool kTransposed>
  __device__ __forceinline__ void load_b(uint32_t (&b)[4], int n, int k) const {
    load<kTransposed>(b, n + threadIdx.x / 16 % 2 * 8, k + threadIdx.x / 8 % 2 * 8);
  }

 private:
  template <bool kTransposed>
  __device__ __forceinline__ void load(uint32_t (&to)[4], int mn, int k) const {
    const int row = threadIdx.x % 8;
    sm80::ldmatrix<kTransposed>(to, kTransposed ? address(k + row, mn) : address(mn + row, k));
  }
};

// A warp's [16 kM, 16 kN] accumulators.
template <int kM, int kN>
struct Accumulators {
  float values[kM][2 * kN][4] = {};

  // Adds a x the 16 rows of K from `k` on of the tile `b`, starting at its column `n`.
  template <bool kTransposed, class BTile>
  __device__ __forceinline__ void add(const uint32_t (&a)[kM][4], const BTile& b, int n, int k) {
#pragma unroll
    for (int j = 0; j < kN; ++j) {
      uint32_t pair[4];
      b.template load_b<kTransposed>(pair, n + j * kFragment, k);
#pragma unroll
      for (int i = 0; i < kM; ++i) {
        sm80::mma<BFloat16>(values[i][2 * j], a[i], pair[0], pair[1]);
        sm80::mma<BFloat16>(values[i][2 * j + 1], a[i], pair[2], pair[3]);
      }
    }
  }
};

// Zeroes the dropped elements of a pair of bf16. They share one of their keys.
__device__ __forceinline__ uint32_t masked_pair(uint32_t pair, DropoutMask mask, uint32_t key,
                                                uint2 other_keys) {
  if (!mask.keeps(key, other_keys.x)) pair &= 0xffff0000U;
  if (!mask.keeps(key, other_keys.y)) pair &= 0x0000ffffU;
  return pair;
}

// In a fragment, a lane holds rows `fragment_row()` and 8 more, and pairs of columns from `fragment_col()`.
inline __device__ int fragment_row() { return WarpTeam::lane() / 4; }
inline __device__ int fragment_col() { return WarpTeam::lane() % 4 * 2; }
inline __device__ int warp_index() { return threadIdx.x / kWarpSize; }

}  // namespace tigon::lora
