// torch's scaled GEMMs, which reach the FP8 tensor cores of Ada and Blackwell. They take both operands with K
// last, and cannot add to their result.
#pragma once

#include "layers/sinks.h"

namespace tigon {

using Fp8Data = Values<uint8_t>;

constexpr ScalarType kE4m3 = ScalarType::Float8_e4m3fn;
constexpr ScalarType kE5m2 = ScalarType::Float8_e5m2;
constexpr ScalarType kE8m0 = ScalarType::Float8_e8m0fnu;

// Views part of a buffer in one of torch's 8-bit dtypes. The view does not keep the buffer alive.
Tensor view_bytes(const Fp8Data& buffer, int64_t offset, ScalarType type, const Shape& sizes,
                  const Shape& strides);

struct ScaledOperand {
  Tensor data;  // [M, K] on the left, and [K, N] or [G, K, N] on the right
  Tensor scales;
};

// out = a x b. Fast accumulation leaves the whole sum in the tensor cores, which keep about 14 bits of it on
// Ada and Hopper.
void scaled_mm(const ScaledOperand& a, const ScaledOperand& b, bool fast_accumulation, const Array& out);

// sink (+)= the last rows of a x b, as many as the sink has.
void scaled_wgrad(const Call& call, const ScaledOperand& a, const ScaledOperand& b, const Sink& sink);

// Returns bf16. `ends` is [G] on the device, and cuts M if b is [G, K, N], or else K.
Array scaled_grouped_mm(const Call& call, const ScaledOperand& a, const ScaledOperand& b, const Tensor& ends);

}  // namespace tigon
