// A block holds a row in registers, kPacks packs in each thread, so each matrix is read or written only once.
#include <cuda_pipeline.h>

#include "core/access.h"
#include "core/error.h"
#include "core/fp8.h"
#include "core/launch.cuh"
#include "kernels/norm/norm.h"

namespace tigon {
namespace {

constexpr int kMaxThreads = 512;
// Beyond this many elements of a row in each thread, the backward pass would run out of registers.
constexpr int kMaxHeldElements = 16;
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
__device__ R affine(R x_hat, const Op& op) {
  R scale = R::load(op.weight, 0);
  R shift{};
  if (op.bias.present()) shift = R::load(op.bias, 0);
#pragma unroll
  for (int i = 0; i < R::size; ++i) x_hat[i] = x_hat[i] * (op.offset + scale[i]) + shift[i];
  return x_hat;
}

template <class A, int kPacks>
__device__ void store_fp8(Row<A, kPacks> y, const NormForward& op, int64_t row) {
  using R = Row<A, kPacks>;
  float amax = 0.0F;
#pragma unroll
  for (int i = 0; i < R::size; ++i) {
    y[i] = A::rounded(op.y, y[i]);
    amax = maximum(amax, R::inside(op.x, i) ? magnitude_for_amax(y[i]) : 0.0F);
  }
  amax = Team::max(amax);
  if (threadIdx.x == 0) op.amaxes[row] = amax;
  const float inverse = power_of_two(-scale_exponent(amax));
  const auto word = [&](int i) {
    return encode<Fp8::e4m3>(y[i] * inverse, y[i + 1] * inverse, y[i + 2] * inverse, y[i + 3] * inverse);
  };
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (R::column(pack) >= op.x.cols) continue;
    store_vectorized(op.fp8_data + row * op.x.cols + R::column(pack),
                     uint2{word(pack * 8), word(pack * 8 + 4)});
  }
}

template <class A, int kPacks, bool kAdds, bool kQuantizes = false>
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
  if (!kQuantizes || op.y.present()) x.store(op.y, row);
  if constexpr (kQuantizes) store_fp8(x, op, row);
}

// Loads the backward pass's three inputs. For aligned bf16, each thread prefetches its own packs into shared
// memory two rows ahead, so that loads stay in flight while the block reduces.
template <class A, int kPacks>
class Inputs {
 public:
  using R = Row<A, kPacks>;
  static constexpr bool kBuffered = std::is_same_v<A, TunedAccess>;
  static constexpr int kStages = 2;
  static constexpr int kBytesPerThread = kBuffered ? kStages * 3 * kPacks * 16 : 0;

  static __device__ void prefetch(int input, const Matrix& matrix, int64_t row, int round) {
    if (row >= matrix.rows) return;
#pragma unroll
    for (int pack = 0; pack < (kBuffered ? kPacks : 0); ++pack) {
      const int column = R::column(pack) < matrix.cols ? R::column(pack) : 0;
      __pipeline_memcpy_async(slot(input, round, pack), matrix.at<BFloat16>(row, column), 16);
    }
  }

  // Returns this round's row, and prefetches the one that is kStages rounds of `step` ahead.
  static __device__ R take(int input, const Matrix& matrix, int64_t row, int round, int64_t step) {
    if constexpr (kBuffered) {
      R result;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        result.packs[pack] = A::load(Matrix{slot(input, round, pack)}, 0, 0);
      prefetch(input, matrix, row + kStages * step, round);
      return result;
    } else {
      return R::load(matrix, row);
    }
  }

 private:
  static __device__ float4* slot(int input, int round, int pack) {
    return workspace + ((round % kStages * 3 + input) * kPacks + pack) * block_threads() + block_thread();
  }
};

// Sums two values over the threads that share a row. Rounds alternate between two buffers, so one barrier is
// enough. LayerNorm has more arithmetic and gains from a barrier for each row, which lets one row's
// arithmetic overlap the others' loads. RMSNorm measures faster with one barrier for the block.
template <bool kBarrierPerRow>
__device__ float2 sum_over_row(float first, float second, int round) {
  __shared__ float2 warp_partials[2][kMaxThreads / kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  float2* row_partials = warp_partials[round % 2] + threadIdx.y * warps;
  const float2 partial{WarpTeam::sum(first), WarpTeam::sum(second)};
  if (kBarrierPerRow && warps == 1) return partial;
  if (WarpTeam::lane() == 0) row_partials[threadIdx.x / kWarpSize] = partial;
  if constexpr (kBarrierPerRow) {
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
  } else {
    __syncthreads();
  }
  float2 total{};
#pragma unroll 4
  for (int warp = 0; warp < warps; ++warp)
    total = {total.x + row_partials[warp].x, total.y + row_partials[warp].y};
  return total;
}

// Adds up the gradients that the block's rows have accumulated, in a fixed order, into the block's row of
// `partials`.
template <class A, int kPacks>
__device__ void store_partial(Row<A, kPacks> partial, const Matrix& partials) {
  using R = Row<A, kPacks>;
  float* thread_partials = reinterpret_cast<float*>(workspace) + block_thread();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < R::size; ++i) thread_partials[i * block_threads()] = partial[i];
  __syncthreads();
  for (int other = 1; threadIdx.y == 0 && other < blockDim.y; ++other) {
#pragma unroll
    for (int i = 0; i < R::size; ++i) partial[i] += thread_partials[i * block_threads() + other * blockDim.x];
  }
  if (threadIdx.y == 0) partial.template store<Access<float, A::width>>(partials, blockIdx.x);
}

// Blocks are persistent and work on several rows at once, so that the parameters' gradients accumulate in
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
  for (int round = 0; round < In::kStages; ++round) {
    In::prefetch(0, op.sum, row + round * step, round);
    In::prefetch(1, op.grad_y, row + round * step, round);
    In::prefetch(2, op.grad_sum, row + round * step, round);
    __pipeline_commit();
  }
  RowMoments next = row < op.sum.rows ? op.moments[row] : RowMoments{};
  for (int round = 0; blockIdx.x + round * step < op.sum.rows; ++round, row += step) {
    const bool active = row < op.sum.rows;  // Inactive rows only take part in the barrier.
    const RowMoments moments = next;
    if (row + step < op.sum.rows) next = op.moments[row + step];
    R x_hat{};
    R grad{};
    float dot = 0.0F;
    float total = 0.0F;
    if (active) {
      R weight = R::load(op.weight, 0);
      __pipeline_wait_prior(In::kStages - 1);
      x_hat = In::take(0, op.sum, row, round, step);
      grad = In::take(1, op.grad_y, row, round, step);
#pragma unroll
      for (int i = 0; i < R::size; ++i) {
        x_hat[i] = (kCentered ? x_hat[i] - moments.mean : x_hat[i]) * moments.rstd;
        grad_weight[i] += grad[i] * x_hat[i];
        if constexpr (kCentered) grad_bias[i] += grad[i];
        grad[i] = R::inside(op.sum, i) ? grad[i] * (op.offset + weight[i]) : 0.0F;
        dot += grad[i] * x_hat[i];
        total += grad[i];
      }
    }
    R grad_x{};
    if (active && op.grad_sum.present()) grad_x = In::take(2, op.grad_sum, row, round, step);
    __pipeline_commit();
    const float2 sums = sum_over_row<kCentered>(dot, kCentered ? total : 0.0F, round);
    if (!active) continue;
    dot = sums.x * per_column;
    total = kCentered ? sums.y * per_column : 0.0F;
#pragma unroll
    for (int i = 0; i < R::size; ++i) grad_x[i] += moments.rstd * (grad[i] - x_hat[i] * dot - total);
    grad_x.store(op.grad_x, row);
    if (op.y.present()) affine(x_hat, op).store(op.y, row);
  }
  const int64_t width = op.sum.cols;
  store_partial(grad_weight, op.partials.block(0, 0, gridDim.x, width));
  if constexpr (kCentered) store_partial(grad_bias, op.partials.block(0, width, gridDim.x, width));
}

// The backward pass for rows that are too wide for registers. It reads each row twice, the second time from
// the cache, and accumulates the parameters' gradients in the block's row of `partials`.
template <class A>
__global__ void __launch_bounds__(kMaxThreads) norm_backward_wide(NormBackward op) {
  using Values = Floats<A::width>;
  using Partial = Access<float, A::width>;
  const int width = static_cast<int>(op.sum.cols);
  const auto for_each_column = [&](const auto& body) {
    for (int col = threadIdx.x * A::width; col < width; col += blockDim.x * A::width) body(col);
  };
  const auto load = [](const Matrix& matrix, int64_t row, int col) {
    return matrix.present() ? A::load(matrix, row, col) : Values{};
  };
  wait_for_previous_kernel();
  for_each_column([&](int col) {
    for (; col < op.partials.cols; col += width) Partial::store(op.partials, blockIdx.x, col, {});
  });
  for (int64_t row = blockIdx.x; row < op.sum.rows; row += gridDim.x) {
    const RowMoments moments = op.moments[row];
    float dot = 0.0F;
    float total = 0.0F;
    for_each_column([&](int col) {
      const Values x = A::load(op.sum, row, col);
      const Values grad_y = A::load(op.grad_y, row, col);
      const Values weight = A::load(op.weight, 0, col);
#pragma unroll
      for (int i = 0; i < A::width; ++i) {
        const float grad = grad_y[i] * (op.offset + weight[i]);
        dot += grad * (x[i] - moments.mean) * moments.rstd;
        total += grad;
      }
    });
    dot = Team::sum(dot) / static_cast<float>(width);
    total = op.centered ? Team::sum(total) / static_cast<float>(width) : 0.0F;
    for_each_column([&](int col) {
      const Values x = A::load(op.sum, row, col);
      const Values grad_y = A::load(op.grad_y, row, col);
      const Values weight = A::load(op.weight, 0, col);
      Values grad_x = load(op.grad_sum, row, col);
      Values y = load(op.bias, 0, col);
      Values grad_weight = Partial::load(op.partials, blockIdx.x, col);
      Values grad_bias = op.centered ? Partial::load(op.partials, blockIdx.x, width + col) : Values{};
#pragma unroll
      for (int i = 0; i < A::width; ++i) {
        const float x_hat = (x[i] - moments.mean) * moments.rstd;
        grad_x[i] += moments.rstd * (grad_y[i] * (op.offset + weight[i]) - x_hat * dot - total);
        y[i] += x_hat * (op.offset + weight[i]);
        grad_weight[i] += grad_y[i] * x_hat;
        grad_bias[i] += grad_y[i];
      }
      A::store(op.grad_x, row, col, grad_x);
      if (op.y.present()) A::store(op.y, row, col, y);
      Partial::store(op.partials, blockIdx.x, col, grad_weight);
      if (op.centered) Partial::store(op.partials, blockIdx.x, width + col, grad_bias);
    });
  }
}

template <class Op>
struct LaunchConfig {
  void (*kernel)(Op);
  dim3 threads;
  int64_t shared_bytes = 0;
};

template <class A, int kPacks>
LaunchConfig<NormForward> choose_config(const NormForward& op, unsigned threads) {
  if constexpr (A::width == 8) {
    if (op.fp8_data != nullptr) return {norm_forward<A, kPacks, false, true>, threads};
  }
  require(op.fp8_data == nullptr, "norm: rows must be aligned to 8 elements to be quantized to FP8");
  return {op.delta.present() ? norm_forward<A, kPacks, true> : norm_forward<A, kPacks, false>, threads};
}

template <class A, int kPacks>
LaunchConfig<NormBackward> choose_config(const NormBackward& op, unsigned threads) {
  if constexpr (Row<A, kPacks>::size > kMaxHeldElements) {
    return {norm_backward_wide<A>, kMaxThreads};
  } else {
    const unsigned rows = kMaxThreads / threads;
    return {op.centered ? norm_backward<A, kPacks, true> : norm_backward<A, kPacks, false>,
            {threads, rows},
            threads * rows *
                larger<int64_t>(Inputs<A, kPacks>::kBytesPerThread, kMaxHeldElements * sizeof(float))};
  }
}

template <class Op>
LaunchConfig<Op> choose_config(const Op& op, std::initializer_list<Matrix> operands) {
  const int64_t width = op.weight.cols;
  const auto threads = [&](int per_thread) { return round_up(ceil_div(width, per_thread), kWarpSize); };
  if (!all_aligned(operands, 8)) {
    require(threads(8) <= kMaxThreads, "norm: rows of ", width, " are too wide unless aligned to 8 elements");
    return choose_config<RaggedAccess, 8>(op, threads(8));
  }
  if (threads(16) <= kMaxThreads) {
    return all_bf16(operands) ? choose_config<TunedAccess, 2>(op, threads(16))
                              : choose_config<AlignedAccess, 2>(op, threads(16));
  }
  require(threads(64) <= kMaxThreads, "norm: rows of ", width, " are too wide; the most is ",
          64 * kMaxThreads);
  return choose_config<AlignedAccess, 8>(op, threads(64));
}

LaunchConfig<NormBackward> choose_config(const NormBackward& op) {
  return choose_config(op, {op.sum, op.grad_y, op.grad_sum, op.weight, op.bias, op.grad_x, op.y});
}

}  // namespace

void run(const NormForward& op, const Gpu& gpu) {
  const auto [kernel, threads, bytes] = choose_config(op, {op.x, op.delta, op.weight, op.bias, op.sum, op.y});
  launch(gpu, kernel,
         {.blocks = dim3(op.x.rows), .threads = threads, .shared_bytes = bytes, .programmatic_launch = true},
         op);
}

void run(const NormBackward& op, const Gpu& gpu) {
  const auto [kernel, threads, bytes] = choose_config(op);
  launch(gpu, kernel,
         {.blocks = dim3(op.partials.rows),
          .threads = threads,
          .shared_bytes = bytes,
          .programmatic_launch = true},
         op);
}

int64_t norm_partial_rows(const NormBackward& op, const Gpu& gpu) {
  const auto [kernel, threads, bytes] = choose_config(op);
  int resident = 0;
  allow_shared_bytes(kernel, bytes);
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads.x * threads.y, bytes));
  return larger<int64_t>(1, smaller<int64_t>(op.sum.rows, resident * gpu.multiprocessors));
}

}  // namespace tigon
