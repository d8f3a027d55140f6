// A quantised weight is a tensor of bytes: uint8 for 4 bits, and int8 for 8. Its last dimension is the bytes
// of one row, and its other dimensions are those of the weight. See kernels/quantize/quantize.h.
#pragma once

#include "layers/call.h"

namespace tigon {

bool is_quantized(const Tensor& weight);
int64_t bits_of(const Tensor& weight);

// Returns the shape that `dequantized` would have, with the packed weight as its data.
Array packed_view(const Call& call, const Tensor& weight, const char* name, DType dtype);

// Returns the dequantised weight as a matrix, with its leading dimensions flattened into rows.
Array dequantized(const Call& call, const Tensor& weight, const char* name, DType dtype);

}  // namespace tigon
