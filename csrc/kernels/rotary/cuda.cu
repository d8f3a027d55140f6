// Fused QK-norm and RoPE on a GPU. A few adjacent lanes take a batch of heads of one token, and each lane
// holds the same pairs of elements of every head. So a lane loads its angles and weights once, and has the
// whole batch's loads in flight together.
#include <bit>

#include "core/access.h"
#include "core/launch.cuh"
#include "kernels/rotary/arithmetic.cuh"
#include "kernels/rotary/table.h"

namespace tigon {
namespace {

constexpr int kWarps = kLoopThreads / kWarpSize;
constexpr int kPairs = 4;  // for each lane, so that a head of 256 takes one warp
constexpr int kBatch = 2;

// How the heads are divided among warps. A warp takes the same batch of heads in a few adjacent tokens.
struct Layout {
  int lanes;  // per token; a power of two if a norm reduces across them
  int heads;
  int q_batches;
  int batches;
  int64_t warps;
};

// The elements that a lane holds of one head. RoPE turns a[i] with b[i].
struct Pairs {
  Floats<kPairs> a;
  Floats<kPairs> b;

  __device__ Pairs operator*(Pairs other) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) other.a[i] *= a[i], other.b[i] *= b[i];
    return other;
  }

  // Here `angles` is [cos | sin]. A direction of 1 applies RoPE, and -1 its transpose.
  __device__ Pairs rotated(const Pairs& angles, float direction) const {
    Pairs result;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 pair = rotate_pair(a[i], b[i], angles.a[i], direction * angles.b[i]);
      result.a[i] = pair.x;
      result.b[i] = pair.y;
    }
    return result;
  }

  template <class Body>
  __device__ void update(const Pairs& other, const Body& body) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) a[i] = body(a[i], other.a[i]), b[i] = body(b[i], other.b[i]);
  }
};

// One lane's part of a batch of heads. A lane with no work reads valid addresses and stores nothing, because
// the whole warp must reach the shuffles.
template <class A>
class Lane {
 public:
  using Batch = Pairs[kBatch];

  __device__ Lane(const Rotation& rotation, const Layout& layout, int64_t warp)
      : rotation_(rotation), lanes_(layout.lanes) {
    // The last tokens come first, because the kernel before this one has left those in L2.
    warp = layout.warps - 1 - warp;
    const int batch = static_cast<int>(warp % layout.batches);
    const int q_heads = static_cast<int>(rotation.q_heads);
    is_query_ = batch < layout.q_batches;
    first_head_ = is_query_ ? batch * kBatch : q_heads + (batch - layout.q_batches) * kBatch;
    last_head_ = (is_query_ ? q_heads : layout.heads) - 1;
    const int tokens_per_warp = kWarpSize / lanes_;
    token_ = warp / layout.batches * tokens_per_warp + WarpTeam::lane() / lanes_;
    first_pair_ = WarpTeam::lane() % lanes_ * kPairs;
    active_ = WarpTeam::lane() < tokens_per_warp * lanes_ && token_ < rotation.qk.rows &&
              2 * first_pair_ < rotation.head_dim;
    if (!active_) token_ = first_pair_ = 0;
  }

  __device__ bool is_query() const { return is_query_; }
  __device__ bool has(int index) const { return active_ && first_head_ + index <= last_head_; }
  __device__ int head(int index) const { return smaller(first_head_ + index, last_head_); }
  __device__ int64_t token() const { return token_; }

  // Loads the batch from a matrix in which head h starts at column_of(h).
  template <class From = A, class ColumnOf>
  __device__ void load(Batch& batch, const Matrix& matrix, const ColumnOf& column_of) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = load_head<From>(matrix, token_, column_of(head(i)));
  }

  __device__ void store(const Pairs& pairs, const Matrix& matrix, int64_t col) const {
    for_each_pack([&](int first, int a, int b) {
      A::store(matrix, token_, col + a, reinterpret_cast<const Piece&>(pairs.a.values[first]));
      A::store(matrix, token_, col + b, reinterpret_cast<const Piece&>(pairs.b.values[first]));
    });
  }

  __device__ Pairs angles() const {
    Pairs angles;
    for_each_pack([&](int first, int a, int b) {
      Piece cosine;
      Piece sine{};
#pragma unroll
      for (float& value : cosine.values) value = 1.0F;
      if (a < rotation_.table.cols) {
        cosine = Access<float, A::width>::load(rotation_.table, token_, a);
        sine = Access<float, A::width>::load(rotation_.table, token_, b);
      }
      reinterpret_cast<Piece&>(angles.a.values[first]) = cosine;
      reinterpret_cast<Piece&>(angles.b.values[first]) = sine;
    });
    return angles;
  }

  __device__ Pairs weight() const {
    Pairs weight = load_head<A>(is_query_ ? rotation_.q_weight : rotation_.k_weight, 0, 0);
    weight.update(weight, [&](float value, float) { return value + rotation_.weight_offset; });
    return weight;
  }

  // Returns the mean of x * y over the head.
  __device__ float mean_product(const Pairs& x, const Pairs& y) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) sum += x.a[i] * y.a[i] + x.b[i] * y.b[i];
    return mean_over_head(sum);
  }

  // Returns the mean of x * x, summed in the order of arithmetic.cuh.
  __device__ float mean_square(const Pairs& x) const {
    static_assert(kPairs == 4);
    return mean_over_head(sum_of_squares(x.a[0], x.a[1], x.b[0], x.b[1])) +
           mean_over_head(sum_of_squares(x.a[2], x.a[3], x.b[2], x.b[3]));
  }

  // Scales a head to unit RMS, and returns the factor.
  __device__ float normalize(Pairs& x, float mean_square) const {
    const float rstd = inverse_sqrt(mean_square + rotation_.eps);
    x.update(x, [&](float value, float) { return value * rstd; });
    return rstd;
  }

  // Returns the columns of a pair's two elements. Those that RoPE leaves alone are paired in the same way.
  static __device__ int2 columns_of_pair(const Rotation& rotation, int pair) {
    const int turned = static_cast<int>(rotation.table.cols) / 2;
    return pair < turned ? int2{pair, pair + turned}
                         : int2{pair + turned, pair + static_cast<int>(rotation.head_dim) / 2};
  }

 private:
  using Piece = Floats<A::width>;

  __device__ float mean_over_head(float sum) const {
    sum = active_ ? sum : 0.0F;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      const float other = __shfl_xor_sync(kAllLanes, sum, step);
      if (step < lanes_) sum += other;
    }
    return quotient(sum, static_cast<float>(rotation_.head_dim));
  }

  template <class Body>
  __device__ void for_each_pack(const Body& body) const {
#pragma unroll
    for (int first = 0; first < kPairs; first += A::width) {
      const int2 columns = columns_of_pair(rotation_, first_pair_ + first);
      body(first, columns.x, columns.y);
    }
  }

  template <class From>
  __device__ Pairs load_head(const Matrix& matrix, int64_t row, int64_t col) const {
    Pairs pairs;
    for_each_pack([&](int first, int a, int b) {
      reinterpret_cast<Piece&>(pairs.a.values[first]) = From::load(matrix, row, col + a);
      reinterpret_cast<Piece&>(pairs.b.values[first]) = From::load(matrix, row, col + b);
    });
    return pairs;
  }

  const Rotation& rotation_;
  int64_t token_;
  int lanes_;
  int first_head_;
  int last_head_;
  int first_pair_;
  bool is_query_;
  bool active_;
};

template <class A>
__global__ void __launch_bounds__(kLoopThreads)
    rope_forward(const __grid_constant__ RotateForward op, Layout layout) {
  wait_for_previous_kernel();
  const Rotation& rotation = op.rotation;
  const int64_t warp = global_thread() / kWarpSize;
  if (warp >= layout.warps) return;
  const Lane<A> lane(rotation, layout, warp);
  Pairs x[kBatch];
  lane.load(x, rotation.qk, [&](int head) { return rotation.column_of(head); });
  const auto angles = lane.angles();
  if (rotation.q_weight.present()) {
    const auto weight = lane.weight();
#pragma unroll
    for (auto& head : x) {
      lane.normalize(head, lane.mean_square(head));
      head = head * weight;
    }
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (lane.has(i)) lane.store(x[i].rotated(angles, 1.0F), op.out, lane.head(i) * rotation.head_dim);
  }
}

// Writes the gradient of a lane's batch of heads, and returns the batch's part of the weight's gradient.
template <class A>
__device__ __forceinline__ Pairs backward_batch(const RotateBackward& op, const Lane<A>& lane) {
  const Rotation& rotation = op.rotation;
  const bool has_norm = rotation.q_weight.present();
  Pairs x[kBatch];
  Pairs grads[kBatch];
  const Matrix& source = lane.is_query() ? op.grad_q : op.grad_k;
  const auto source_column = [&](int head) {
    return (head - (lane.is_query() ? 0 : rotation.q_heads)) * rotation.head_dim;
  };
  const auto angles = lane.angles();
  if (source.dtype == DType::f32) {
    lane.template load<Access<float, A::width>>(grads, source, source_column);
  } else {
    lane.load(grads, source, source_column);
  }
  Pairs grad_weight{};
  if (has_norm) {
    lane.load(x, rotation.qk, [&](int head) { return rotation.column_of(head); });
    const auto weight = lane.weight();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float rstd = lane.normalize(x[i], lane.mean_product(x[i], x[i]));
      auto& grad = grads[i] = grads[i].rotated(angles, -1.0F);
      if (lane.has(i)) grad_weight.update(grad * x[i], [](float sum, float term) { return sum + term; });
      grad = grad * weight;
      const float mean = lane.mean_product(grad, x[i]);
      grad.update(x[i], [&](float value, float x_hat) { return rstd * (value - x_hat * mean); });
    }
  } else {
#pragma unroll
    for (auto& grad : grads) grad = grad.rotated(angles, -1.0F);
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (lane.has(i)) lane.store(grads[i], op.grad_qk, rotation.column_of(lane.head(i)));
  }
  return grad_weight;
}

template <class A>
__global__ void __launch_bounds__(kLoopThreads)
    rope_backward(const __grid_constant__ RotateBackward op, Layout layout) {
  wait_for_previous_kernel();
  const int64_t warp = global_thread() / kWarpSize;
  if (warp < layout.warps) backward_batch(op, Lane<A>(op.rotation, layout, warp));
}

// Each block loops over batches, and writes one row of `partials`.
template <class A>
__global__ void __launch_bounds__(kLoopThreads)
    rope_backward_with_weights(const __grid_constant__ RotateBackward op, Layout layout) {
  __shared__ float sums[2][2][kPairs][kLoopThreads];  // [q or k][a or b][pair][thread]
  for (int i = 0; i < 4 * kPairs; ++i) (&sums[0][0][0])[i][threadIdx.x] = 0.0F;
  wait_for_previous_kernel();
  for (int64_t warp = global_thread() / kWarpSize; warp < layout.warps; warp += gridDim.x * kWarps) {
    const Lane<A> lane(op.rotation, layout, warp);
    const auto grad_weight = backward_batch(op, lane);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      sums[!lane.is_query()][0][i][threadIdx.x] += grad_weight.a[i];
      sums[!lane.is_query()][1][i][threadIdx.x] += grad_weight.b[i];
    }
  }
  __syncthreads();
  const int head_dim = static_cast<int>(op.rotation.head_dim);
  for (int index = threadIdx.x; index < 2 * head_dim; index += kLoopThreads) {
    const int part = index / head_dim;
    const int half = index % head_dim / (head_dim / 2);
    const int pair = index % (head_dim / 2);
    float sum = 0.0F;
    for (int thread = pair / kPairs; thread < kLoopThreads; thread += layout.lanes)
      sum += sums[part][half][pair % kPairs][thread];
    const int2 columns = Lane<A>::columns_of_pair(op.rotation, pair);
    *op.partials.at<float>(blockIdx.x, part * head_dim + (half == 0 ? columns.x : columns.y)) = sum;
  }
}

Layout layout_of(const Rotation& rotation) {
  const unsigned packs = rotation.head_dim / 2 / kPairs;
  const int lanes = static_cast<int>(rotation.q_weight.present() ? std::bit_ceil(packs) : packs);
  const int64_t q_batches = ceil_div(rotation.q_heads, kBatch);
  const int64_t batches = q_batches + ceil_div(rotation.heads() - rotation.q_heads, kBatch);
  return {.lanes = lanes,
          .heads = static_cast<int>(rotation.heads()),
          .q_batches = static_cast<int>(q_batches),
          .batches = static_cast<int>(batches),
          .warps = ceil_div(rotation.qk.rows, kWarpSize / lanes) * batches};
}

Grid grid_of(int64_t blocks) {
  return {.blocks = dim3(blocks), .threads = kLoopThreads, .programmatic_launch = true};
}

// Calls `body` with the fastest Access that suits the operands, and the gradients, which may also be fp32.
template <class Body>
void with_pair_access(const Rotation& rotation, const Matrix& out, std::initializer_list<Matrix> grads,
                      const Body& body) {
  const auto operands = {rotation.qk, rotation.q_weight, rotation.k_weight, out};
  if (rotation.table.cols % 8 != 0 || !all_aligned({rotation.table}, 4) || !all_aligned(operands, 4) ||
      !all_aligned(grads, 4))
    return body(RaggedAccess{});
  const bool has_fp16 =
      std::ranges::any_of(grads, [](const Matrix& grad) { return grad.dtype == DType::f16; });
  all_bf16(operands) && !has_fp16 ? body(Access<BFloat16, 4>{}) : body(Access<AnyType, 4>{});
}

}  // namespace

void run(const RotaryTable& op, const Gpu& gpu) {
  for_each_pack<1>(gpu, op.table.rows, op.table.cols / 2, RotaryTableEntry{op});
}

void run(const RotateForward& op, const Gpu& gpu) {
  const Layout layout = layout_of(op.rotation);
  with_pair_access(op.rotation, op.out, {}, [&]<class A>(A) {
    launch(gpu, rope_forward<A>, grid_of(ceil_div(layout.warps, kWarps)), op, layout);
  });
}

void run(const RotateBackward& op, const Gpu& gpu) {
  const Layout layout = layout_of(op.rotation);
  with_pair_access(op.rotation, op.grad_qk, {op.grad_q, op.grad_k}, [&]<class A>(A) {
    if (op.partials.present())
      return launch(gpu, rope_backward_with_weights<A>, grid_of(op.partials.rows), op, layout);
    launch(gpu, rope_backward<A>, grid_of(ceil_div(layout.warps, kWarps)), op, layout);
  });
}

}  // namespace tigon
