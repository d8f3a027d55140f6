// A few neighbouring lanes share a head. Each holds one pack of its first half and the matching one of its
// second.
#include <bit>

#include "core/access.h"
#include "core/error.h"
#include "core/launch.cuh"
#include "kernels/rotary/table.h"

namespace tigon {
namespace {

constexpr int kThreads = 256;

struct Heads {
  int64_t total;  // over all tokens
  int per_token;
  int half;
  int lanes;  // a power of two where a norm sums across them
};

// Threads with no work read a valid place and store nothing, because the whole warp must reach the shuffles.
struct Spot {
  int64_t token;
  int head;
  int offset;
  bool active;

  __device__ Spot(const Heads& heads, int64_t thread, int width) {
    const int64_t index = thread / heads.lanes;
    offset = thread % heads.lanes * width;
    active = index < heads.total && offset < heads.half;
    token = active ? index / heads.per_token : 0;
    head = active ? index % heads.per_token : 0;
    offset = active ? offset : 0;
  }
};

template <class A>
struct Halves {
  Floats<A::width> a;
  Floats<A::width> b;

  static __device__ Halves load(const Matrix& matrix, int64_t row, int head, const Spot& spot, int half) {
    const int col = 2 * half * head + spot.offset;
    return {A::load(matrix, row, col), A::load(matrix, row, col + half)};
  }

  __device__ void store(const Matrix& matrix, const Spot& spot, int half) const {
    const int col = 2 * half * spot.head + spot.offset;
    if (!spot.active) return;
    A::store(matrix, spot.token, col, a);
    A::store(matrix, spot.token, col + half, b);
  }

  __device__ void turn(const Matrix& table, const Spot& spot, int half, float direction) {
    const auto angle = Halves<Access<float, A::width>>::load(table, spot.token, 0, spot, half);
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      const float first = a[i];
      const float sine = direction * angle.b[i];
      a[i] = first * angle.a[i] - b[i] * sine;
      b[i] = b[i] * angle.a[i] + first * sine;
    }
  }

  __device__ float mean_product(const Halves& other, const Spot& spot, const Heads& heads) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < A::width; ++i) sum += a[i] * other.a[i] + b[i] * other.b[i];
    return WarpTeam::sum(spot.active ? sum : 0.0F, heads.lanes) / static_cast<float>(2 * heads.half);
  }
};

template <class A, bool kNorm>
__global__ void __launch_bounds__(kThreads) rotate_forward(RotateForward op, Heads heads) {
  const Rotation& rotation = op.rotation;
  const Spot spot(heads, global_thread(), A::width);
  auto x = Halves<A>::load(rotation.qk, spot.token, spot.head, spot, heads.half);
  if constexpr (kNorm) {
    const Matrix norm = spot.head < rotation.query_heads ? rotation.q_weight : rotation.k_weight;
    const auto weight = Halves<A>::load(norm, 0, 0, spot, heads.half);
    const float rstd = inverse_sqrt(x.mean_product(x, spot, heads) + rotation.eps);
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      x.a[i] *= rstd * weight.a[i];
      x.b[i] *= rstd * weight.b[i];
    }
  }
  x.turn(rotation.table, spot, heads.half, 1.0F);
  x.store(op.out, spot, heads.half);
}

template <class A>
__device__ Halves<A> load_gradient(const RotateBackward& op, const Spot& spot, const Heads& heads) {
  const bool is_query = spot.head < op.rotation.query_heads;
  const Matrix source = is_query ? op.grad_q : op.grad_k;
  // Attention's kernels may leave their sums in fp32.
  const auto [a, b] = Halves<Access<AnyType, A::width>>::load(
      source, spot.token, spot.head - (is_query ? 0 : op.rotation.query_heads), spot, heads.half);
  return {a, b};
}

template <class A>
__global__ void __launch_bounds__(kThreads) rotate_backward(RotateBackward op, Heads heads) {
  const Spot spot(heads, global_thread(), A::width);
  auto grad = load_gradient<A>(op, spot, heads);
  grad.turn(op.rotation.table, spot, heads.half, -1.0F);
  grad.store(op.grad_qk, spot, heads.half);
}

template <class A>
__global__ void __launch_bounds__(kThreads, 3) norm_rotate_backward(RotateBackward op, Heads heads) {
  // Each thread's share of the two weights' gradients, as [query or key][half][element].
  __shared__ float shares[4 * A::width][kThreads + 1];
  for (int i = 0; i < 4 * A::width; ++i) shares[i][threadIdx.x] = 0.0F;
  const Rotation& rotation = op.rotation;
  const int64_t end = round_up(heads.total * heads.lanes, kThreads);
  for (int64_t thread = global_thread(); thread < end; thread += int64_t{gridDim.x} * kThreads) {
    const Spot spot(heads, thread, A::width);
    const bool is_query = spot.head < rotation.query_heads;
    auto grad = load_gradient<A>(op, spot, heads);
    auto unit = Halves<A>::load(rotation.qk, spot.token, spot.head, spot, heads.half);
    grad.turn(rotation.table, spot, heads.half, -1.0F);
    const Matrix norm = is_query ? rotation.q_weight : rotation.k_weight;
    const auto weight = Halves<A>::load(norm, 0, 0, spot, heads.half);
    const float rstd = inverse_sqrt(unit.mean_product(unit, spot, heads) + rotation.eps);
    const int first = is_query ? 0 : 2 * A::width;
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      unit.a[i] *= rstd;
      unit.b[i] *= rstd;
      shares[first + i][threadIdx.x] += spot.active ? grad.a[i] * unit.a[i] : 0.0F;
      shares[first + A::width + i][threadIdx.x] += spot.active ? grad.b[i] * unit.b[i] : 0.0F;
      grad.a[i] *= weight.a[i];
      grad.b[i] *= weight.b[i];
    }
    const float along = grad.mean_product(unit, spot, heads);
#pragma unroll
    for (int i = 0; i < A::width; ++i) {
      grad.a[i] = rstd * (grad.a[i] - unit.a[i] * along);
      grad.b[i] = rstd * (grad.b[i] - unit.b[i] * along);
    }
    grad.store(op.grad_qk, spot, heads.half);
  }
  __syncthreads();
  for (int col = threadIdx.x; col < 4 * heads.half; col += kThreads) {
    const int offset = col % heads.half;
    float sum = 0.0F;
    for (int thread = offset / A::width; thread < kThreads; thread += heads.lanes) {
      sum += shares[col / heads.half * A::width + offset % A::width][thread];
    }
    *op.partials.at<float>(blockIdx.x, col) = sum;
  }
}

template <class Body>
void with_heads(const Rotation& rotation, std::initializer_list<Matrix> operands, const Body& body) {
  const int half = static_cast<int>(rotation.table.cols / 2);
  const int per_token = static_cast<int>(rotation.qk.cols / rotation.table.cols);
  const auto call = [&]<class A>(A access) {
    const unsigned packs = half / A::width;
    const int lanes = static_cast<int>(rotation.q_weight.present() ? std::bit_ceil(packs) : packs);
    const Heads heads{rotation.qk.rows * per_token, per_token, half, lanes};
    body(access, heads, Grid{dim3(ceil_div(heads.total * lanes, kThreads)), kThreads});
  };
  require(all_aligned(operands, 4) && rotation.table.rows_aligned(4),
          "rotate: rows must start on 4 elements");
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
  with_heads(rotation, {rotation.qk, rotation.q_weight, rotation.k_weight, op.out},
             [&]<class A>(A, const Heads& heads, const Grid& grid) {
               launch(gpu, rotation.q_weight.present() ? rotate_forward<A, true> : rotate_forward<A, false>,
                      grid, op, heads);
             });
}

void run(const RotateBackward& op, const Gpu& gpu) {
  const Rotation& rotation = op.rotation;
  const auto as_if_bf16 = [](Matrix matrix) {
    if (matrix.dtype == DType::f32 && matrix.rows_aligned(8)) matrix.dtype = DType::bf16;
    return matrix;
  };
  with_heads(rotation,
             {rotation.qk, rotation.q_weight, rotation.k_weight, as_if_bf16(op.grad_q), as_if_bf16(op.grad_k),
              op.grad_qk},
             [&]<class A>(A, const Heads& heads, const Grid& grid) {
               if (!op.partials.present()) return launch(gpu, rotate_backward<A>, grid, op, heads);
               launch(gpu, norm_rotate_backward<A>, {dim3(op.partials.rows), kThreads}, op, heads);
             });
}

}  // namespace tigon
