#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// The gated kinds take [gate | up] and give f(gate) * up. GeGLU uses the tanh form of GELU.
enum class Activation : int32_t { none, swiglu, geglu, gelu_tanh, gelu_erf };

TIGON_INLINE constexpr bool is_gated(Activation kind) {
  return kind == Activation::swiglu || kind == Activation::geglu;
}

// Scales row r by weights[index[r]], or by 0 where index[r] < 0: an expert row's routing weight.
struct RowScale {
  const float* weights = nullptr;
  const int32_t* index = nullptr;  // [T]
};

// y = scale * activation(x), rounded once.
struct ActivationForward {
  Activation kind;
  Matrix x;  // [T, 2F] if gated, else [T, F]
  Matrix y;  // [T, F] out
  RowScale scale;
};
TIGON_KERNEL(ActivationForward);

// Also gives y again, so that no block has to keep it. `y` may be `grad_y`.
struct ActivationBackward {
  Activation kind;
  Matrix x;       // as forward
  Matrix grad_y;  // [T, F]
  Matrix grad_x;  // as x, out
  Matrix y;       // [T, F] out, optional
  RowScale scale;
  float* grad_scale = nullptr;  // out, indexed as scale.weights; required with a scale
};
TIGON_KERNEL(ActivationBackward);

}  // namespace tigon
