// A block holds a row in registers, kPacks packs a thread, so each matrix crosses the bus once.
#include <cuda_pipeline.h>

#include "core/access.h"
#include "core/error.h"
#include "core/fp8.h"
#include "core/launch.cuh"
#include "kernels/norm/norm.h"

namespace tigon {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kSharedRowSize = 16;  // A thread with more elements has its block to one row.
using Team = BlockTeam<kMaxThreads>;

extern __shared__ float4 workspace[];
__device__ int block_threads() { return blockDim.x * blockDim.y; }
__device__ int block_thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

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

template <class R, class Op>
__device__ R affine(R unit, const Op& op) {
  R scale = R::load(op.weight, 0);
  R shift{};
  if (op.bias.present()) shift = R::load(op.bias, 0);
#pragma unroll
  for (int i = 0; i < R::size; ++i) unit[i] = unit[i] * (op.offset + scale[i]) + shift[i];
  return unit;
}

template <class A, int kPacks>
__device__ void store_codes(Row<A, kPacks> y, const NormForward& op, int64_t row) {
  using R = Row<A, kPacks>;
  float peak = 0.0F;
#pragma unroll
  for (int i = 0; i < R::size; ++i) {
    y[i] = A::rounded(op.y, y[i]);
    peak = maximum(peak, R::inside(op.x, i) ? size_for_peak(y[i]) : 0.0F);
  }
  peak = Team::max(peak);
  if (threadIdx.x == 0) op.peaks[row] = peak;
  const float inverse = power_of_two(-scale_exponent(peak));
  const auto word = [&](int i) {
    return encode<Fp8::e4m3>(y[i] * inverse, y[i + 1] * inverse, y[i + 2] * inverse, y[i + 3] * inverse);
  };
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (R::column(pack) >= op.x.cols) continue;
    store_whole(op.codes + row * op.x.cols + R::column(pack), uint2{word(pack * 8), word(pack * 8 + 4)});
  }
}

template <class A, int kPacks, bool kAdds, bool kEncodes = false>
__global__ void __launch_bounds__(kMaxThreads) norm_forward(NormForward op) {
  using R = Row<A, kPacks>;
  const int64_t row = blockIdx.x;
  wait_for_previous_kernel();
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
  x = affine(x, op);
  if (!kEncodes || op.y.present()) x.store(op.y, row);
  if constexpr (kEncodes) store_codes(x, op, row);
}

// The backward pass's three inputs. In the tuned case each thread copies its own packs to shared memory two
// rows ahead, so that the bus stays busy while the block reduces.
template <class A, int kPacks>
class Inputs {
 public:
  using R = Row<A, kPacks>;
  static constexpr bool kBuffered = std::is_same_v<A, TunedAccess>;
  static constexpr int kAhead = 2;
  static constexpr int kBytesPerThread = kBuffered ? kAhead * 3 * kPacks * 16 : 0;

  static __device__ void request(int input, const Matrix& matrix, int64_t row, int round) {
    if (row >= matrix.rows) return;
#pragma unroll
    for (int pack = 0; pack < (kBuffered ? kPacks : 0); ++pack) {
      const int column = R::column(pack) < matrix.cols ? R::column(pack) : 0;
      __pipeline_memcpy_async(slot(input, round, pack), matrix.at<BFloat16>(row, column), 16);
    }
  }

  // Also requests the row that `step` leads to in kAhead rounds.
  static __device__ R take(int input, const Matrix& matrix, int64_t row, int round, int64_t step) {
    if constexpr (kBuffered) {
      R result;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        result.packs[pack] = A::load(Matrix{slot(input, round, pack)}, 0, 0);
      request(input, matrix, row + kAhead * step, round);
      return result;
    } else {
      return R::load(matrix, row);
    }
  }

 private:
  static __device__ float4* slot(int input, int round, int pack) {
    return workspace + ((round % kAhead * 3 + input) * kPacks + pack) * block_threads() + block_thread();
  }
};

// Sums two values over the threads that share a row. Rounds alternate buffers, so one barrier is enough.
// LayerNorm has more arithmetic, and gains when rows drift apart so that it overlaps the others' loads.
// RMSNorm measures faster when they stay in step.
template <bool kRowsDrift>
__device__ float2 sum_over_row(float first, float second, int round) {
  __shared__ float2 shares[2][kMaxThreads / kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  float2* mine = shares[round % 2] + threadIdx.y * warps;
  const float2 share{WarpTeam::sum(first), WarpTeam::sum(second)};
  if (kRowsDrift && warps == 1) return share;
  if (WarpTeam::lane() == 0) mine[threadIdx.x / kWarpSize] = share;
  if constexpr (kRowsDrift) {
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
  } else {
    __syncthreads();
  }
  float2 total{};
#pragma unroll 4
  for (int warp = 0; warp < warps; ++warp) total = {total.x + mine[warp].x, total.y + mine[warp].y};
  return total;
}

// Adds up what the block's rows have gathered, in a fixed order, into the block's row of `partials`.
template <class A, int kPacks>
__device__ void store_partial(Row<A, kPacks> share, const Matrix& partials) {
  using R = Row<A, kPacks>;
  if constexpr (R::size <= kSharedRowSize) {
    float* shares = reinterpret_cast<float*>(workspace) + block_thread();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < R::size; ++i) shares[i * block_threads()] = share[i];
    __syncthreads();
    for (int other = 1; threadIdx.y == 0 && other < blockDim.y; ++other) {
#pragma unroll
      for (int i = 0; i < R::size; ++i) share[i] += shares[i * block_threads() + other * blockDim.x];
    }
  }
  if (threadIdx.y == 0) share.template store<Access<float, A::width>>(partials, blockIdx.x);
}

// Blocks are persistent and work on several rows at once, so that the parameters' gradients build up in
// registers and leave few partial sums.
template <class A, int kPacks, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads) norm_backward(NormBackward op) {
  using R = Row<A, kPacks>;
  const float per_column = 1.0F / static_cast<float>(op.sum.cols);
  R grad_weight{};
  R grad_bias{};
  using In = Inputs<A, kPacks>;
  const int64_t step = gridDim.x * blockDim.y;
  int64_t row = threadIdx.y * gridDim.x + blockIdx.x;
  wait_for_previous_kernel();
  for (int round = 0; round < In::kAhead; ++round) {
    In::request(0, op.sum, row + round * step, round);
    In::request(1, op.grad_y, row + round * step, round);
    In::request(2, op.grad_sum, row + round * step, round);
    __pipeline_commit();
  }
  RowMoments next = row < op.sum.rows ? op.moments[row] : RowMoments{};
  for (int round = 0; blockIdx.x + round * step < op.sum.rows; ++round, row += step) {
    const bool active = row < op.sum.rows;  // The others only keep the barrier.
    const RowMoments moments = next;
    if (row + step < op.sum.rows) next = op.moments[row + step];
    R unit{};
    R grad{};
    float along = 0.0F;
    float total = 0.0F;
    if (active) {
      R weight = R::load(op.weight, 0);
      __pipeline_wait_prior(In::kAhead - 1);
      unit = In::take(0, op.sum, row, round, step);
      grad = In::take(1, op.grad_y, row, round, step);
#pragma unroll
      for (int i = 0; i < R::size; ++i) {
        unit[i] = (kCentered ? unit[i] - moments.mean : unit[i]) * moments.rstd;
        grad_weight[i] += grad[i] * unit[i];
        if constexpr (kCentered) grad_bias[i] += grad[i];
        grad[i] = R::inside(op.sum, i) ? grad[i] * (op.offset + weight[i]) : 0.0F;
        along += grad[i] * unit[i];
        total += grad[i];
      }
    }
    R grad_x{};
    if (active && op.grad_sum.present()) grad_x = In::take(2, op.grad_sum, row, round, step);
    __pipeline_commit();
    const float2 sums = sum_over_row<kCentered>(along, kCentered ? total : 0.0F, round);
    if (!active) continue;
    along = sums.x * per_column;
    total = kCentered ? sums.y * per_column : 0.0F;
#pragma unroll
    for (int i = 0; i < R::size; ++i) grad_x[i] += moments.rstd * (grad[i] - unit[i] * along - total);
    grad_x.store(op.grad_x, row);
    if (op.y.present()) affine(unit, op).store(op.y, row);
  }
  const int64_t width = op.sum.cols;
  store_partial(grad_weight, op.partials.block(0, 0, gridDim.x, width));
  if constexpr (kCentered) store_partial(grad_bias, op.partials.block(0, width, gridDim.x, width));
}

template <class Op>
struct Choice {
  void (*kernel)(Op);
  dim3 threads;
  int64_t shared_bytes = 0;
};

template <class A, int kPacks>
Choice<NormForward> choose(const NormForward& op, unsigned threads) {
  if constexpr (A::width == 8) {
    if (op.codes != nullptr) return {norm_forward<A, kPacks, false, true>, threads};
  }
  require(op.codes == nullptr, "norm: rows must be aligned to 8 elements to be given in FP8");
  return {op.delta.present() ? norm_forward<A, kPacks, true> : norm_forward<A, kPacks, false>, threads};
}

template <class A, int kPacks>
Choice<NormBackward> choose(const NormBackward& op, unsigned threads) {
  const unsigned rows = Row<A, kPacks>::size <= kSharedRowSize ? kMaxThreads / threads : 1;
  return {
      op.centered ? norm_backward<A, kPacks, true> : norm_backward<A, kPacks, false>,
      {threads, rows},
      threads * rows * larger<int64_t>(Inputs<A, kPacks>::kBytesPerThread, kSharedRowSize * sizeof(float))};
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
  const auto [kernel, threads, bytes] = choose(op, {op.x, op.delta, op.weight, op.bias, op.sum, op.y});
  launch(gpu, kernel,
         {.blocks = dim3(op.x.rows), .threads = threads, .shared_bytes = bytes, .starts_early = true}, op);
}

void run(const NormBackward& op, const Gpu& gpu) {
  const auto [kernel, threads, bytes] = choose(op);
  launch(gpu, kernel,
         {.blocks = dim3(op.partials.rows), .threads = threads, .shared_bytes = bytes, .starts_early = true},
         op);
}

int64_t norm_partial_rows(const NormBackward& op, const Gpu& gpu) {
  const auto [kernel, threads, bytes] = choose(op);
  int resident = 0;
  allow_shared_bytes(kernel, bytes);
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads.x * threads.y, bytes));
  return larger<int64_t>(1, smaller<int64_t>(op.sum.rows, resident * gpu.multiprocessors));
}

}  // namespace tigon
