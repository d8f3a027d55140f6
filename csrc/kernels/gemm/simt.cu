// The grouped products without tensor cores, for fp32 and for rows that are not aligned.
#include "core/access.h"
#include "kernels/gemm/problem.cuh"

namespace tigon {
namespace {

constexpr int kSide = 16;
constexpr int kPerThread = 4;
constexpr int kTile = kSide * kPerThread;
using Stage = float[kSide][kTile + 1];

// Fills stage[k][i] from `source`, which is [i, k] or [k, i], with zeros past its edges.
__device__ void fill(Stage& stage, const Matrix& source, bool k_last) {
  for (int index = threadIdx.x; index < kSide * kTile; index += blockDim.x) {
    const int row = index / (k_last ? kSide : kTile);
    const int col = index % (k_last ? kSide : kTile);
    const float value = row < source.rows && col < source.cols ? element(source, row, col) : 0.0F;
    (k_last ? stage[col][row] : stage[row][col]) = value;
  }
}

__global__ void __launch_bounds__(kSide* kSide) plain_product(const __grid_constant__ Problem problem) {
  __shared__ Stage a;
  __shared__ Stage b;
  const int down = threadIdx.x / kSide;
  const int across = threadIdx.x % kSide;
  const bool a_k_last = problem.form != Form::at_b;
  const bool b_k_last = problem.form == Form::a_bt;
  TileWalk<kTile, kTile> walk(problem);
  for (Tile tile; walk.next(tile);) {
    const int height = tile.m_end - tile.m;
    const int width = problem.n - tile.n;
    const int64_t b_row = first_b_row(problem, tile);
    float sums[kPerThread][kPerThread] = {};
    for (int k = tile.k; k < tile.k_end; k += kSide) {
      const int depth = tile.k_end - k;
      __syncthreads();
      fill(a,
           a_k_last ? problem.a.block(tile.m, k, height, depth) : problem.a.block(k, tile.m, depth, height),
           a_k_last);
      fill(b,
           b_k_last ? problem.b.block(b_row + tile.n, k, width, depth)
                    : problem.b.block(b_row + k, tile.n, depth, width),
           b_k_last);
      __syncthreads();
      for (int step = 0; step < kSide; ++step) {
#pragma unroll
        for (int i = 0; i < kPerThread * kPerThread; ++i) {
          sums[i / kPerThread][i % kPerThread] +=
              a[step][i / kPerThread * kSide + down] * b[step][i % kPerThread * kSide + across];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kPerThread * kPerThread; ++i) {
      const int row = i / kPerThread * kSide + down;
      const int col = i % kPerThread * kSide + across;
      if (row >= height || col >= width) continue;
      const Matrix out = problem.out.block(first_out_row(problem, tile) + tile.m, tile.n, height, width);
      const float before = problem.accumulate ? element(out, row, col) : 0.0F;
      set_element(out, row, col, before + sums[i / kPerThread][i % kPerThread]);
    }
  }
}

}  // namespace

void run_plain(const Problem& problem, const Gpu& gpu) {
  launch(gpu, plain_product, {dim3(4 * gpu.multiprocessors), kSide * kSide}, problem);
}

}  // namespace tigon
