// Fused QK-norm and RoPE on a GPU. A few adjacent lanes share a head. Each lane holds one pack of the head's
// first half and the matching pack of its second half.
#include <bit>

#include "core/access.h"
#include "core/error.h"
#include "core/launch.cuh"
#include "kernels/rotary/table.h"

namespace tigon {
namespace {

constexpr int kThreads = 256;

struct HeadLayout {
  int64_t total;  // the number of heads over all tokens
  int per_token;
  int half;
  int lanes;  // per head; a power of two if a norm reduces across them
};

// The elements that one thread handles. Threads with no work read a valid address and store nothing, because
// the whole warp must reach the shuffles.
struct ThreadCoord {
  int64_t token;
  int head;
  int offset;
  bool active;

  __device__ ThreadCoord(const HeadLayout& layout, int64_t thread, int width) {
    const int64_t index = thread / layout.lanes;
    offset = thread % layout.lanes * width;
    active = index < layout.total && offset < layout.half;
    token = active ? index / layout.per_token : 0;
    head = active ? index % layout.per_token : 0;
    offset = active ? offset : 0;
  }
};

template <class A>
struct HalfPair {
  Floats<A::width> a;
  Floats<A::width> b;

  static __device__ HalfPair load(const Matrix& matrix, int64_t row, int head, const ThreadCoord& coord,
                                  int half) {
    const int col = 2 * half * head + coord.offset;
    return {A::load(matrix, row, col), A::load(matrix, row, col + half)};
  }

  __device__ void store(const Matrix& matrix, const ThreadCoord& coord, int half) const {
    const int col = 2 * half * coord.head + coord.offset;
    if (!coord.active) return;
    A::store(matrix, coord.token, col, a);
    A::store(matrix, coord.token, col + half, b);
  }

  __device__ void rotate(const Matrix& table, const ThreadCoord& coord, int half, float direction) {
    const auto angle = HalfPair<Access<float, A::width>>::load(table, coord.token, 0, coord, half);
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      const float first = a[i];
      const float sine = direction * angle.b[i];
      a[i] = first * angle.a[i] - b[i] * sine;
      b[i] = b[i] * angle.a[i] + first * sine;
    }
  }

  __device__ float mean_dot_with(const HalfPair& other, const ThreadCoord& coord,
                                 const HeadLayout& layout) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < A::width; ++i) sum += a[i] * other.a[i] + b[i] * other.b[i];
    return WarpTeam::sum(coord.active ? sum : 0.0F, layout.lanes) / static_cast<float>(2 * layout.half);
  }
};

template <class A, bool kNorm>
__global__ void __launch_bounds__(kThreads) rope_forward(RotateForward op, HeadLayout layout) {
  const Rotation& rotation = op.rotation;
  const ThreadCoord coord(layout, global_thread(), A::width);
  auto x = HalfPair<A>::load(rotation.qk, coord.token, coord.head, coord, layout.half);
  if constexpr (kNorm) {
    const Matrix norm = coord.head < rotation.q_heads ? rotation.q_weight : rotation.k_weight;
    const auto weight = HalfPair<A>::load(norm, 0, 0, coord, layout.half);
    const float rstd = inverse_sqrt(x.mean_dot_with(x, coord, layout) + rotation.eps);
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      x.a[i] *= rstd * weight.a[i];
      x.b[i] *= rstd * weight.b[i];
    }
  }
  x.rotate(rotation.table, coord, layout.half, 1.0F);
  x.store(op.out, coord, layout.half);
}

template <class A>
__device__ HalfPair<A> load_gradient(const RotateBackward& op, const ThreadCoord& coord,
                                     const HeadLayout& layout) {
  const bool is_query = coord.head < op.rotation.q_heads;
  const Matrix source = is_query ? op.grad_q : op.grad_k;
  // The attention kernels may return their gradients in fp32.
  const auto [a, b] = HalfPair<Access<AnyType, A::width>>::load(
      source, coord.token, coord.head - (is_query ? 0 : op.rotation.q_heads), coord, layout.half);
  return {a, b};
}

template <class A>
__global__ void __launch_bounds__(kThreads) rope_backward(RotateBackward op, HeadLayout layout) {
  const ThreadCoord coord(layout, global_thread(), A::width);
  auto grad = load_gradient<A>(op, coord, layout);
  grad.rotate(op.rotation.table, coord, layout.half, -1.0F);
  grad.store(op.grad_qk, coord, layout.half);
}

template <class A>
__global__ void __launch_bounds__(kThreads, 3) qk_norm_rope_backward(RotateBackward op, HeadLayout layout) {
  // Each thread's partial sums of the two weights' gradients, as [query or key][half][element].
  __shared__ float weight_partials[4 * A::width][kThreads + 1];
  for (int i = 0; i < 4 * A::width; ++i) weight_partials[i][threadIdx.x] = 0.0F;
  const Rotation& rotation = op.rotation;
  const int64_t end = round_up(layout.total * layout.lanes, kThreads);
  for (int64_t thread = global_thread(); thread < end; thread += int64_t{gridDim.x} * kThreads) {
    const ThreadCoord coord(layout, thread, A::width);
    const bool is_query = coord.head < rotation.q_heads;
    auto grad = load_gradient<A>(op, coord, layout);
    auto x_hat = HalfPair<A>::load(rotation.qk, coord.token, coord.head, coord, layout.half);
    grad.rotate(rotation.table, coord, layout.half, -1.0F);
    const Matrix norm = is_query ? rotation.q_weight : rotation.k_weight;
    const auto weight = HalfPair<A>::load(norm, 0, 0, coord, layout.half);
    const float rstd = inverse_sqrt(x_hat.mean_dot_with(x_hat, coord, layout) + rotation.eps);
    const int first = is_query ? 0 : 2 * A::width;
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      x_hat.a[i] *= rstd;
      x_hat.b[i] *= rstd;
      weight_partials[first + i][threadIdx.x] += coord.active ? grad.a[i] * x_hat.a[i] : 0.0F;
      weight_partials[first + A::width + i][threadIdx.x] += coord.active ? grad.b[i] * x_hat.b[i] : 0.0F;
      grad.a[i] *= weight.a[i];
      grad.b[i] *= weight.b[i];
    }
    const float mean_dot = grad.mean_dot_with(x_hat, coord, layout);
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      grad.a[i] = rstd * (grad.a[i] - x_hat.a[i] * mean_dot);
      grad.b[i] = rstd * (grad.b[i] - x_hat.b[i] * mean_dot);
    }
    grad.store(op.grad_qk, coord, layout.half);
  }
  __syncthreads();
  for (int col = threadIdx.x; col < 4 * layout.half; col += kThreads) {
    const int offset = col % layout.half;
    float sum = 0.0F;
    for (int thread = offset / A::width; thread < kThreads; thread += layout.lanes) {
      sum += weight_partials[col / layout.half * A::width + offset % A::width][thread];
    }
    *op.partials.at<float>(blockIdx.x, col) = sum;
  }
}

template <class Body>
void with_head_layout(const Rotation& rotation, std::initializer_list<Matrix> operands, const Body& body) {
  const int half = static_cast<int>(rotation.table.cols / 2);
  const int per_token = static_cast<int>(rotation.qk.cols / rotation.table.cols);
  const auto call = [&]<class A>(A access) {
    const unsigned packs = half / A::width;
    const int lanes = static_cast<int>(rotation.q_weight.present() ? std::bit_ceil(packs) : packs);
    const HeadLayout layout{rotation.qk.rows * per_token, per_token, half, lanes};
    body(access, layout, Grid{dim3(ceil_div(layout.total * lanes, kThreads)), kThreads});
  };
  require(all_aligned(operands, 4) && rotation.table.rows_aligned(4),
          "rotate: rows must be aligned to 4 elements");
  if (!all_bf16(operands)) return call(Access<AnyType, 4>{});
  if (half % 8 != 0 || !all_aligned(operands, 8)) return call(Access<BFloat16, 4>{});
  return call(TunedAccess{});
}

}  // namespace

void run(const RotaryTable& op, const Gpu& gpu) {
  for_each_pack<1>(gpu, op.table.rows, op.table.cols / 2, RotaryTableEntry{op});
}

void run(const RotateForward& op, const Gpu& gpu) {
  const Rotation& rotation = op.rotation;
  with_head_layout(rotation, {rotation.qk, rotation.q_weight, rotation.k_weight, op.out},
                   [&]<class A>(A, const HeadLayout& layout, const Grid& grid) {
                     launch(gpu, rotation.q_weight.present() ? rope_forward<A, true> : rope_forward<A, false>,
                            grid, op, layout);
                   });
}

void run(const RotateBackward& op, const Gpu& gpu) {
  const Rotation& rotation = op.rotation;
  const auto as_if_bf16 = [](Matrix matrix) {
    if (matrix.dtype == DType::f32 && matrix.rows_aligned(8)) matrix.dtype = DType::bf16;
    return matrix;
  };
  with_head_layout(rotation,
                   {rotation.qk, rotation.q_weight, rotation.k_weight, as_if_bf16(op.grad_q),
                    as_if_bf16(op.grad_k), op.grad_qk},
                   [&]<class A>(A, const HeadLayout& layout, const Grid& grid) {
                     if (!op.partials.present()) return launch(gpu, rope_backward<A>, grid, op, layout);
                     launch(gpu, qk_norm_rope_backward<A>, {dim3(op.partials.rows), kThreads}, op, layout);
                   });
}

}  // namespace tigon
