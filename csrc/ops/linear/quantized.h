// A quantised weight is a tensor of bytes: uint8 for 4 bits, int8 for 8. Its last dimension is one row's
// share of the bytes, and the others are the weight's own. See kernels/quantize/quantize.h.
#pragma once

#include "ops/call.h"

namespace tigon {

bool is_quantized(const Tensor& weight);

// The values that it stands for, as [everything else, last dimension].
Array dequantized(const Call& call, const Tensor& weight, const char* name, DType dtype);

}  // namespace tigon
