#include "layers/linear/quantized.h"

#include "kernels/quantize/quantize.h"

namespace tigon {
bool is_quantized(const Tensor& weight) {
  return weight.scalar_type() == ScalarType::Byte || weight.scalar_type() == ScalarType::Char;
}

Array dequantized(const Call& call, const Tensor& weight, const char* name, DType dtype) {
  call.check_device(weight, name);
  const int64_t bits = weight.scalar_type() == ScalarType::Byte ? 4 : 8;
  const int64_t row_bytes = weight.dim() > 0 ? weight.size(weight.dim() - 1) : 0;
  call.require(is_quantized(weight) && row_bytes > 0 && row_bytes % quantized_block_bytes(bits) == 0 &&
                   weight.is_contiguous() && weight.storage_offset() == 0,
               name, " is not what quantize returned");
  Array values = call.empty(weight.numel() / row_bytes,
                            row_bytes / quantized_block_bytes(bits) * kQuantizedBlock, dtype);
  call.launch(Dequantize{values, weight.data_ptr(), bits});
  return values;
}

}  // namespace tigon
