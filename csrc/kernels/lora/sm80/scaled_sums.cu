#include "core/access.h"
#include "core/launch.cuh"
#include "kernels/lora/lora.h"

namespace tigon {
namespace {

constexpr int kMaxSums = 16;
constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 5;  // leaves registers for a whole batch of loads
constexpr int kWidth = 4;

struct Arguments {
  int first_blocks[kMaxSums];
  bool aligned[kMaxSums];  // whether the output is
  int count;
  ScaledSum sums[kMaxSums];
};

__device__ __forceinline__ Floats<kWidth> total_of(const ScaledSum& sum, int64_t row, int64_t col) {
  if (sum.count == 1) return Access<AnyType, kWidth>::load(sum.first, row, col);
  // A batch's loads are in flight together.
  constexpr int kBatch = 16;
  Floats<kWidth> total{};
  for (int first = 0; first < sum.count; first += kBatch) {
    Floats<kWidth> terms[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < sum.count)
        terms[i] = Access<float, kWidth>::load(sum.first, row, (first + i) * sum.pitch + col);
    }
#pragma unroll
    for (int i = 0; i < kBatch * kWidth; ++i) total[i % kWidth] += terms[i / kWidth][i % kWidth];
  }
  return total;
}

template <int kAtOnce>
__device__ __forceinline__ void write(const ScaledSum& sum, int64_t row, int64_t col, const float* total) {
  using A = Access<AnyType, kAtOnce>;
#pragma unroll
  for (int first = 0; first < kWidth; first += kAtOnce) {
    Floats<kAtOnce> values{};
    if (sum.out.accumulate) values = A::load(sum.out.matrix, row, col + first);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] += total[first + i];
    A::store(sum.out.matrix, row, col + first, values);
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    lora_scaled_sums(const __grid_constant__ Arguments arguments) {
  int which = 0;
  while (which + 1 < arguments.count && blockIdx.x >= arguments.first_blocks[which + 1]) ++which;
  const ScaledSum& sum = arguments.sums[which];
  const unsigned packs = sum.out.matrix.cols / kWidth;
  const unsigned index = (blockIdx.x - arguments.first_blocks[which]) * kThreads + threadIdx.x;
  const int64_t row = index / packs;
  const int64_t col = index % packs * kWidth;
  wait_for_previous_kernel();
  if (row >= sum.out.matrix.rows) return;
  Floats<kWidth> total = total_of(sum, row, col);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) total[i] *= sum.scale;
  if (sum.column_scales.present()) {
    const auto scales = Access<AnyType, kWidth>::load(sum.column_scales, 0, col);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) total[i] *= sum.column_offset + scales[i];
  }
  if (sum.times_rstd.present()) {
    Floats<kWidth> scaled;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) scaled[i] = total[i] * sum.moments[row].rstd;
    Access<BFloat16, kWidth>::store(sum.times_rstd, row, col, scaled);
  }
  if (arguments.aligned[which]) return write<kWidth>(sum, row, col, total.values);
  write<1>(sum, row, col, total.values);
}

}  // namespace

void run(const ScaledSums& op, const Gpu& gpu) {
  for (auto sum = op.sums.begin(); sum != op.sums.end();) {
    Arguments arguments{};
    int blocks = 0;
    for (int& i = arguments.count; i < kMaxSums && sum != op.sums.end(); ++i, ++sum) {
      const Matrix& out = sum->out.matrix;
      arguments.first_blocks[i] = blocks;
      arguments.aligned[i] = out.rows_aligned(kWidth);
      arguments.sums[i] = *sum;
      blocks += static_cast<int>(ceil_div(out.rows * out.cols, kThreads * kWidth));
    }
    launch(gpu, lora_scaled_sums, {.blocks = dim3(blocks), .threads = kThreads, .programmatic_launch = true},
           arguments);
  }
}

}  // namespace tigon
