#pragma once

#include "core/access.h"
#include "core/error.h"
#include "kernels/activation/curve.h"

namespace tigon {

// An activation without a gate ignores `up`.
template <Activation kKind, int N>
TIGON_INLINE Floats<N> activate(const Floats<N>& x, const Floats<N>& up, float scale) {
  Floats<N> y;
  TIGON_UNROLL
  for (int i = 0; i < N; ++i)
    y[i] = scale * evaluate_activation<kKind>(x[i]).value * (is_gated(kKind) ? up[i] : 1.0F);
  return y;
}

template <int N>
struct ActivationGradients {
  Floats<N> y;
  Floats<N> grad_x;
  Floats<N> grad_up;
  float grad_scale = 0.0F;  // the contribution of these N elements
};

template <Activation kKind, int N>
TIGON_INLINE ActivationGradients<N> activation_gradients(const Floats<N>& x, const Floats<N>& up,
                                                         const Floats<N>& grad_y, float scale) {
  ActivationGradients<N> result;
  TIGON_UNROLL
  for (int i = 0; i < N; ++i) {
    const ValueAndDerivative f = evaluate_activation<kKind>(x[i]);
    const float factor = is_gated(kKind) ? up[i] : 1.0F;
    result.grad_scale += grad_y[i] * f.value * factor;
    result.y[i] = scale * f.value * factor;
    const GatedGradients gradients = gated_gradients(scale * grad_y[i], f, factor);
    result.grad_x[i] = gradients.x;
    result.grad_up[i] = gradients.up;
  }
  return result;
}

template <class A, Activation kKind>
struct ActivationForwardPack {
  ActivationForward op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const auto x = A::load(op.x, row, col);
    const auto up = is_gated(kKind) ? A::load(op.x, row, op.y.cols + col) : x;
    A::store(op.y, row, col, activate<kKind>(x, up, op.scales != nullptr ? op.scales[row] : 1.0F));
  }
};

template <class A, Activation kKind>
struct ActivationBackwardPack {
  ActivationBackward op;

  // Returns this pack's contribution to the scale's gradient.
  TIGON_INLINE float operator()(int64_t row, int64_t col, float scale = 1.0F) const {
    const int64_t up_col = op.grad_y.cols + col;
    const auto x = A::load(op.x, row, col);
    const auto up = is_gated(kKind) ? A::load(op.x, row, up_col) : x;
    const auto result = activation_gradients<kKind>(x, up, A::load(op.grad_y, row, col), scale);
    A::store(op.grad_x, row, col, result.grad_x);
    if constexpr (is_gated(kKind)) A::store(op.grad_x, row, up_col, result.grad_up);
    if (op.y.present()) A::store(op.y, row, col, result.y);
    return result.grad_scale;
  }
};

template <class A, Activation kKind>
struct ScaledActivationBackwardRow {
  ActivationBackwardPack<A, kKind> pack;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t row) const {
    const ActivationBackward& op = pack.op;
    const float scale = op.scales[row];
    typename Team::Sum partial = 0;
    for (int64_t col = team.lane() * A::width; col < op.grad_y.cols; col += Team::size * A::width) {
      partial += pack(row, col, scale);
    }
    const float total = team.sum(partial);
    if (team.lane() == 0) op.grad_scales[row] = total;
  }
};

template <class Body>
void with_kind(Activation kind, const Body& body) {
  using enum Activation;
  if (kind == swiglu) return body(std::integral_constant<Activation, swiglu>{});
  if (kind == geglu) return body(std::integral_constant<Activation, geglu>{});
  if (kind == gelu_tanh) return body(std::integral_constant<Activation, gelu_tanh>{});
  if (kind == gelu_erf) return body(std::integral_constant<Activation, gelu_erf>{});
  reject("activation: the kind is none. Use swiglu, geglu, gelu_tanh or gelu_erf.");
}

template <class A, class Backend>
void run_loops(const ActivationForward& op, const Backend& backend, A /*access*/) {
  with_kind(op.kind, [&]<class Kind>(Kind) {
    for_each_pack<A::width>(backend, op.y.rows, op.y.cols, ActivationForwardPack<A, Kind::value>{op});
  });
}

template <class A, class Backend>
void run_loops(const ActivationBackward& op, const Backend& backend, A /*access*/) {
  with_kind(op.kind, [&]<class Kind>(Kind) {
    const ActivationBackwardPack<A, Kind::value> pack{op};
    if (op.scales == nullptr) return for_each_pack<A::width>(backend, op.x.rows, op.grad_y.cols, pack);
    for_each_row(backend, op.x.rows, op.x.cols, ScaledActivationBackwardRow<A, Kind::value>{pack});
  });
}

template <class Backend>
void run_loops(const ActivationForward& op, const Backend& backend) {
  with_access({op.x, op.y}, [&](auto access) { run_loops(op, backend, access); });
}

template <class Backend>
void run_loops(const ActivationBackward& op, const Backend& backend) {
  with_access({op.x, op.grad_y, op.grad_x, op.y}, [&](auto access) { run_loops(op, backend, access); });
}

}  // namespace tigon
