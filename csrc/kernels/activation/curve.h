#pragma once

#include "kernels/activation/activation.h"

namespace tigon {

struct ValueAndDerivative {
  float value;
  float derivative;
};

template <Activation kKind>
TIGON_INLINE ValueAndDerivative evaluate_activation(float x) {
  if constexpr (kKind == Activation::swiglu) {
    const float gate = sigmoid(x);
    return {x * gate, gate * (1.0F + x * (1.0F - gate))};
  } else if constexpr (kKind == Activation::gelu_erf) {
    constexpr float kSqrtHalf = 0.70710678F;
    constexpr float kInverseSqrtTwoPi = 0.39894228F;
    const float cdf = 0.5F * (1.0F + erff(x * kSqrtHalf));
    return {x * cdf, cdf + x * kInverseSqrtTwoPi * exponential(-0.5F * x * x)};
  } else {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = kLinear * 0.044715F;
    const float gate = sigmoid(x * (kLinear + kCubic * x * x));
    return {x * gate, gate + x * gate * (1.0F - gate) * (kLinear + 3.0F * kCubic * x * x)};
  }
}

struct GatedGradients {
  float x;
  float up;
};

// Returns the gradients of y = f(x) * up, given f's value and derivative at x.
TIGON_INLINE GatedGradients gated_gradients(float grad_y, ValueAndDerivative f, float up) {
  return {grad_y * f.derivative * up, grad_y * f.value};
}

}  // namespace tigon
