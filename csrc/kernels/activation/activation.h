#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// The gated kinds take [gate | up] and give f(gate) * up. GeGLU uses the tanh form of GELU.
enum class Activation : int32_t { none, swiglu, geglu, gelu_tanh, gelu_erf };

TIGON_INLINE constexpr bool is_gated(Activation kind) {
  return kind == Activation::swiglu || kind == Activation::geglu;
}

// y = scales * activation(x), rounded once.
struct ActivationForward {
  Activation kind;
  Matrix x;                       // [T, 2F] if gated, else [T, F]
  Matrix y;                       // [T, F] out
  const float* scales = nullptr;  // [T] optional: an expert row's routing weight
};
TIGON_KERNEL(ActivationForward);

// The backward kernel can also recompute y, so that no layer has to save it. `y` may alias `grad_y`.
struct ActivationBackward {
  Activation kind;
  Matrix x;       // as in the forward pass
  Matrix grad_y;  // [T, F]
  Matrix grad_x;  // out, with the shape of x
  Matrix y;       // [T, F] out, optional
  const float* scales = nullptr;
  float* grad_scales = nullptr;  // [T] out, required with scales
};
TIGON_KERNEL(ActivationBackward);

}  // namespace tigon
