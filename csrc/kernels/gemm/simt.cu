// The grouped GEMMs without tensor cores, for fp32 and for rows that are not aligned.
#include "core/access.h"
#include "kernels/gemm/problem.cuh"

namespace tigon {
namespace {

constexpr int kThreadsPerSide = 16;
constexpr int kPerThread = 4;
constexpr int kTile = kThreadsPerSide * kPerThread;
using Stage = float[kThreadsPerSide][kTile + 1];

// Fills stage[k][i] from `source`, which is [i, k] or [k, i], with zeros past its edges.
__device__ void load_stage(Stage& stage, const Matrix& source, bool k_major) {
  for (int index = threadIdx.x; index < kThreadsPerSide * kTile; index += blockDim.x) {
    const int row = index / (k_major ? kThreadsPerSide : kTile);
    const int col = index % (k_major ? kThreadsPerSide : kTile);
    const float value = row < source.rows && col < source.cols ? element(source, row, col) : 0.0F;
    (k_major ? stage[col][row] : stage[row][col]) = value;
  }
}

__global__ void __launch_bounds__(kThreadsPerSide* kThreadsPerSide)
    simt_gemm(const __grid_constant__ Problem problem) {
  __shared__ Stage a;
  __shared__ Stage b;
  const int thread_m = threadIdx.x / kThreadsPerSide;
  const int thread_n = threadIdx.x % kThreadsPerSide;
  const bool a_k_major = problem.layout != GemmLayout::at_b;
  const bool b_k_major = problem.layout == GemmLayout::a_bt;
  StaticTileScheduler<kTile, kTile> scheduler(problem);
  for (Tile tile; scheduler.next(tile);) {
    const int height = tile.m_end - tile.m;
    const int width = problem.n - tile.n;
    const int64_t b_row = first_b_row(problem, tile);
    float acc[kPerThread][kPerThread] = {};
    for (int k = tile.k; k < tile.k_end; k += kThreadsPerSide) {
      const int k_left = tile.k_end - k;
      __syncthreads();
      load_stage(
          a,
          a_k_major ? problem.a.block(tile.m, k, height, k_left) : problem.a.block(k, tile.m, k_left, height),
          a_k_major);
      load_stage(b,
                 b_k_major ? problem.b.block(b_row + tile.n, k, width, k_left)
                           : problem.b.block(b_row + k, tile.n, k_left, width),
                 b_k_major);
      __syncthreads();
      for (int step = 0; step < kThreadsPerSide; ++step) {
#pragma unroll
        for (int i = 0; i < kPerThread * kPerThread; ++i) {
          acc[i / kPerThread][i % kPerThread] += a[step][i / kPerThread * kThreadsPerSide + thread_m] *
                                                 b[step][i % kPerThread * kThreadsPerSide + thread_n];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kPerThread * kPerThread; ++i) {
      const int row = i / kPerThread * kThreadsPerSide + thread_m;
      const int col = i % kPerThread * kThreadsPerSide + thread_n;
      if (row >= height || col >= width) continue;
      const Matrix out = problem.out.block(first_out_row(problem, tile) + tile.m, tile.n, height, width);
      const float previous = problem.accumulate ? element(out, row, col) : 0.0F;
      set_element(out, row, col, previous + acc[i / kPerThread][i % kPerThread]);
    }
  }
}

}  // namespace

void run_simt(const Problem& problem, const Gpu& gpu) {
  launch(gpu, simt_gemm, {dim3(4 * gpu.multiprocessors), kThreadsPerSide * kThreadsPerSide}, problem);
}

}  // namespace tigon
