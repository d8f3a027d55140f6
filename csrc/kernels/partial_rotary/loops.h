// A team processes one head at a time. Each element's RoPE partner is loaded a second time, which hits the
// cache.
#pragma once

#include "core/access.h"
#include "kernels/attention/attention.h"
#include "kernels/partial_rotary/partial_rotary.h"

namespace tigon {

template <class A>
struct PartialHead {
  using Values = Floats<A::width>;

  const PartialRotation& rotation;
  int64_t token;
  int64_t head;

  TIGON_INLINE int head_dim() const { return static_cast<int>(rotation.weight.cols); }
  TIGON_INLINE Values x(int col) const {
    return A::load(rotation.x, token, head * rotation.head_stride + col);
  }

  TIGON_INLINE Values weighted(Values values, int col) const {
    const Values weight = A::load(rotation.weight, 0, col);
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) values[i] *= 1.0F + weight[i];
    return values;
  }

  template <class Team>
  TIGON_INLINE float rstd(Team team) const {
    typename Team::Sum squares = 0;
    for (int col = team.lane() * A::width; col < head_dim(); col += Team::size * A::width) {
      const Values values = x(col);
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) squares += values[i] * values[i];
    }
    return inverse_sqrt(team.sum(squares) / static_cast<float>(head_dim()) + rotation.eps);
  }

  // Returns the rotated pack at `col` of the head that `read` loads. `direction` is 1 for RoPE and -1 for its
  // transpose.
  template <class Read>
  TIGON_INLINE Values rotated(const Read& read, int col, float direction) const {
    const int half = static_cast<int>(rotation.table.cols / 2);
    Values own = read(col);
    if (col >= 2 * half) return own;
    const int angle = col < half ? col : col - half;
    const Values partner = read(col < half ? col + half : angle);
    const Values cosine = Access<float, A::width>::load(rotation.table, token, angle);
    const Values sine = Access<float, A::width>::load(rotation.table, token, half + angle);
    const float sign = col < half ? -direction : direction;
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) own[i] = own[i] * cosine[i] + sign * partner[i] * sine[i];
    return own;
  }
};

template <class A>
struct PartialRotateHead {
  PartialRotateForward op;
  int64_t heads;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t index) const {
    const PartialHead<A> head{op.rotation, index / heads, index % heads};
    const float rstd = head.rstd(team);
    for (int col = team.lane() * A::width; col < head.head_dim(); col += Team::size * A::width) {
      auto out = head.rotated([&](int at) { return head.weighted(head.x(at), at); }, col, 1.0F);
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) out[i] *= rstd;
      A::store(op.out, head.token, head.head * head.head_dim() + col, out);
    }
  }
};

// A team processes every P-th head, so that the weight's gradient accumulates in its registers.
template <class A>
struct PartialRotateBackwardSlice {
  PartialRotateBackward op;
  int64_t heads;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t slice) const {
    constexpr int kTeamCols = Team::size * A::width;
    constexpr int kPacks = kMaxHeadDim / kTeamCols;
    const int first_col = team.lane() * A::width;
    const int head_dim = static_cast<int>(op.rotation.weight.cols);
    Floats<A::width> grad_weight[kPacks]{};
    for (int64_t index = slice; index < op.grad_out.rows * heads; index += op.partials.rows) {
      const PartialHead<A> head{op.rotation, index / heads, index % heads};
      const auto read_grad = [&](int at) {
        return Access<AnyType, A::width>::load(op.grad_out, head.token, head.head * head_dim + at);
      };
      const float rstd = head.rstd(team);
      Floats<A::width> grad[kPacks]{};
      typename Team::Sum dot = 0;
      TIGON_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const int col = first_col + pack * kTeamCols;
        if (col >= head_dim) break;
        const auto x = head.x(col);
        const auto grad_normed = head.rotated(read_grad, col, -1.0F);
        grad[pack] = head.weighted(grad_normed, col);
        TIGON_UNROLL
        for (int i = 0; i < A::width; ++i) {
          grad_weight[pack][i] += grad_normed[i] * x[i] * rstd;
          dot += grad[pack][i] * x[i];
        }
      }
      const float correction = team.sum(dot) * rstd * rstd / static_cast<float>(head_dim);
      TIGON_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const int col = first_col + pack * kTeamCols;
        if (col >= head_dim) break;
        auto grad_x = head.x(col);
        TIGON_UNROLL
        for (int i = 0; i < A::width; ++i) grad_x[i] = rstd * (grad[pack][i] - grad_x[i] * correction);
        A::store(op.grad_x, head.token, head.head * op.rotation.head_stride + col, grad_x);
      }
    }
    TIGON_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int col = first_col + pack * kTeamCols;
      if (col < head_dim) Access<float, A::width>::store(op.partials, slice, col, grad_weight[pack]);
    }
  }
};

// Vectorized access requires both halves of the rotated columns to start on a pack boundary.
template <class Body>
void with_rotation_access(const PartialRotation& rotation, const Matrix& out, const Matrix& in_any_dtype,
                          const Body& body) {
  if (rotation.table.cols % 16 != 0 || !all_aligned({rotation.table, in_any_dtype}, 8))
    return body(RaggedAccess{});
  with_access({rotation.x, rotation.weight, out}, body);
}

template <class Backend>
void run_loops(const PartialRotateForward& op, const Backend& backend) {
  const int64_t head_dim = op.rotation.weight.cols;
  const int64_t heads = op.out.cols / head_dim;
  with_rotation_access(op.rotation, op.out, {}, [&]<class A>(A) {
    for_each_row(backend, op.out.rows * heads, head_dim, PartialRotateHead<A>{op, heads});
  });
}

template <class Backend>
void run_loops(const PartialRotateBackward& op, const Backend& backend) {
  const int64_t heads = op.grad_out.cols / op.rotation.weight.cols;
  const int64_t cost = op.grad_out.rows * op.grad_out.cols / op.partials.rows;
  with_rotation_access(op.rotation, op.grad_x, op.grad_out, [&]<class A>(A) {
    for_each_row(backend, op.partials.rows, cost, PartialRotateBackwardSlice<A>{op, heads});
  });
}

}  // namespace tigon
