#include "layers/linear/quantized.h"

#include "kernels/quantize/quantize.h"

namespace tigon {

bool is_quantized(const Tensor& weight) {
  return weight.scalar_type() == ScalarType::Byte || weight.scalar_type() == ScalarType::Char;
}

int64_t bits_of(const Tensor& weight) { return weight.scalar_type() == ScalarType::Byte ? 4 : 8; }

Array packed_view(const Call& call, const Tensor& weight, const char* name, DType dtype) {
  call.check_device(weight, name);
  const int64_t bits = bits_of(weight);
  const int64_t row_bytes = weight.dim() > 0 ? weight.size(weight.dim() - 1) : 0;
  call.require(is_quantized(weight) && row_bytes > 0 && row_bytes % quantized_block_bytes(bits) == 0 &&
                   weight.is_contiguous() && weight.storage_offset() == 0,
               name, " is not what quantize returned");
  const int64_t cols = row_bytes / quantized_block_bytes(bits) * kQuantizedBlock;
  return {{weight.data_ptr(), dtype, weight.numel() / row_bytes, cols, cols}, weight};
}

Array dequantized(const Call& call, const Tensor& weight, const char* name, DType dtype) {
  const Array packed = packed_view(call, weight, name, dtype);
  Array values = call.empty(packed.rows, packed.cols, dtype);
  call.launch(Dequantize{values, packed.data, bits_of(weight)});
  return values;
}

}  // namespace tigon
