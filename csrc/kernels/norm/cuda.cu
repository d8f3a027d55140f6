// A block holds a row in registers, kPacks packs a thread, so each matrix crosses the bus once.
#include "core/access.h"
#include "core/error.h"
#include "core/launch.cuh"
#include "kernels/norm/norm.h"

namespace tigon {
namespace {

constexpr int kMaxThreads = 512;
using Team = BlockTeam<kMaxThreads>;

template <class A, int kPacks>
struct Row {
  static constexpr int size = kPacks * A::width;
  Floats<A::width> packs[kPacks];

  static __device__ int column(int pack) { return (pack * blockDim.x + threadIdx.x) * A::width; }
  static __device__ bool inside(const Matrix& matrix, int i) { return column(i / A::width) < matrix.cols; }
  __device__ float& operator[](int i) { return packs[i / A::width][i % A::width]; }

  // Threads past the end read column 0, because a branch would stop the loads from being in flight together.
  static __device__ Row load(const Matrix& matrix, int64_t row) {
    Row result;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      result.packs[pack] = A::load(matrix, row, column(pack) < matrix.cols ? column(pack) : 0);
    }
    return result;
  }

  template <class Writer = A>
  __device__ void store(const Matrix& matrix, int64_t row) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (column(pack) < matrix.cols) Writer::store(matrix, row, column(pack), packs[pack]);
    }
  }
};

template <class R>
__device__ void store_affine(R unit, const Matrix& weight, const Matrix& bias, const Matrix& y, int64_t row) {
  R scale = R::load(weight, 0);
  R shift{};
  if (bias.present()) shift = R::load(bias, 0);
#pragma unroll
  for (int i = 0; i < R::size; ++i) unit[i] = unit[i] * scale[i] + shift[i];
  unit.store(y, row);
}

template <class A, int kPacks, bool kAdds>
__global__ void __launch_bounds__(kMaxThreads) norm_forward(NormForward op) {
  using R = Row<A, kPacks>;
  const int64_t row = blockIdx.x;
  R x = R::load(op.x, row);
  if constexpr (kAdds) {
    R delta = R::load(op.delta, row);
#pragma unroll
    for (int i = 0; i < R::size; ++i) x[i] = A::rounded(op.sum, x[i] + delta[i]);
    x.store(op.sum, row);
  }
  const float per_column = 1.0F / static_cast<float>(op.x.cols);
  float mean = 0.0F;
  if (op.centered) {
#pragma unroll
    for (int i = 0; i < R::size; ++i) mean += R::inside(op.x, i) ? x[i] : 0.0F;
    mean = Team::sum(mean) * per_column;
  }
  float squares = 0.0F;
#pragma unroll
  for (int i = 0; i < R::size; ++i) {
    x[i] -= mean;
    squares += R::inside(op.x, i) ? x[i] * x[i] : 0.0F;
  }
  const float rstd = inverse_sqrt(Team::sum(squares) * per_column + op.eps);
  if (threadIdx.x == 0) op.moments[row] = {mean, rstd};
#pragma unroll
  for (int i = 0; i < R::size; ++i) x[i] *= rstd;
  store_affine(x, op.weight, op.bias, op.y, row);
}

// Starts a row on its way to L2, so that the bus stays busy while the block reduces the row before it.
__device__ void prefetch(const Matrix& matrix, int64_t row) {
  constexpr int kLineBytes = 128;
  if (row >= matrix.rows) return;
  const auto* bytes = static_cast<const char*>(matrix.block(row, 0, 1, 0).data);
  for (int offset = threadIdx.x * kLineBytes; offset < matrix.cols * size_of(matrix.dtype);
       offset += blockDim.x * kLineBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(bytes + offset));
  }
}

// Blocks are persistent, so that the parameters' gradients build up in registers.
template <class A, int kPacks, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads) norm_backward(NormBackward op) {
  using R = Row<A, kPacks>;
  const float per_column = 1.0F / static_cast<float>(op.sum.cols);
  R grad_weight{};
  R grad_bias{};
  for (int64_t row = blockIdx.x; row < op.sum.rows; row += gridDim.x) {
    R unit = R::load(op.sum, row);
    R grad = R::load(op.grad_y, row);
    R weight = R::load(op.weight, 0);
    const RowMoments moments = op.moments[row];
    prefetch(op.sum, row + gridDim.x);
    prefetch(op.grad_y, row + gridDim.x);
    prefetch(op.grad_sum, row + gridDim.x);
    float along = 0.0F;
    float total = 0.0F;
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      unit[i] = (unit[i] - moments.mean) * moments.rstd;
      grad_weight[i] += grad[i] * unit[i];
      if constexpr (kCentered) grad_bias[i] += grad[i];
      grad[i] = R::inside(op.sum, i) ? grad[i] * weight[i] : 0.0F;
      along += grad[i] * unit[i];
      total += grad[i];
    }
    R grad_x{};
    if (op.grad_sum.present()) grad_x = R::load(op.grad_sum, row);
    along = Team::sum(along) * per_column;
    total = kCentered ? Team::sum(total) * per_column : 0.0F;
#pragma unroll
    for (int i = 0; i < R::size; ++i) grad_x[i] += moments.rstd * (grad[i] - unit[i] * along - total);
    grad_x.store(op.grad_x, row);
    if (op.y.present()) store_affine(unit, op.weight, op.bias, op.y, row);
  }
  using Partial = Access<float, A::width>;
  const int64_t width = op.sum.cols;
  grad_weight.template store<Partial>(op.partials.block(0, 0, gridDim.x, width), blockIdx.x);
  if constexpr (kCentered)
    grad_bias.template store<Partial>(op.partials.block(0, width, gridDim.x, width), blockIdx.x);
}

template <class Op>
struct Choice {
  void (*kernel)(Op);
  unsigned threads;
};

template <class A, int kPacks>
Choice<NormForward> choose(const NormForward& op, unsigned threads) {
  return {op.delta.present() ? norm_forward<A, kPacks, true> : norm_forward<A, kPacks, false>, threads};
}

template <class A, int kPacks>
Choice<NormBackward> choose(const NormBackward& op, unsigned threads) {
  return {op.centered ? norm_backward<A, kPacks, true> : norm_backward<A, kPacks, false>, threads};
}

template <class Op>
Choice<Op> choose(const Op& op, std::initializer_list<Matrix> operands) {
  const int64_t width = op.weight.cols;
  const auto threads = [&](int per_thread) { return round_up(ceil_div(width, per_thread), kWarpSize); };
  if (!all_aligned(operands, 8)) {
    require(threads(8) <= kMaxThreads, "norm: rows of ", width, " are too wide unless aligned to 8 elements");
    return choose<RaggedAccess, 8>(op, threads(8));
  }
  if (threads(16) <= kMaxThreads) {
    return all_bf16(operands) ? choose<TunedAccess, 2>(op, threads(16))
                              : choose<AlignedAccess, 2>(op, threads(16));
  }
  require(threads(64) <= kMaxThreads, "norm: rows of ", width, " are too wide; the most is ",
          64 * kMaxThreads);
  return choose<AlignedAccess, 8>(op, threads(64));
}

Choice<NormBackward> choose(const NormBackward& op) {
  return choose(op, {op.sum, op.grad_y, op.grad_sum, op.weight, op.bias, op.grad_x, op.y});
}

}  // namespace

void run(const NormForward& op, const Gpu& gpu) {
  const auto [kernel, threads] = choose(op, {op.x, op.delta, op.weight, op.bias, op.sum, op.y});
  launch(gpu, kernel, {dim3(op.x.rows), threads}, op);
}

void run(const NormBackward& op, const Gpu& gpu) {
  const auto [kernel, threads] = choose(op);
  launch(gpu, kernel, {dim3(op.partials.rows), threads}, op);
}

int64_t norm_partial_rows(const NormBackward& op, const Gpu& gpu) {
  const auto [kernel, threads] = choose(op);
  int resident = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, 0));
  return larger<int64_t>(1, smaller<int64_t>(op.sum.rows, resident * gpu.multiprocessors));
}

}  // namespace tigon
