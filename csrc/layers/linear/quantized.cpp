#include "layers/linear/quantized.h"

#include "kernels/quantize/quantize.h"

namespace tigon {
namespace {

Tensor quantize(const Tensor& weight_in, int64_t bits) {
  const Call call("quantize", weight_in);
  call.require(bits == 4 || bits == 8, "bits is ", bits, ", but must be 4 or 8");
  const Array weight = call.input(weight_in, "weight");
  call.require(weight.cols % kQuantizedBlock == 0, "the weight is ", weight.cols,
               " wide, which is no multiple of ", kQuantizedBlock);
  Shape shape(weight_in.sizes().begin(), weight_in.sizes().end());
  shape.back() = weight.cols / kQuantizedBlock * quantized_block_bytes(bits);
  Tensor packed = call.empty(shape, bits == 4 ? ScalarType::Byte : ScalarType::Char);
  call.launch(Quantize{weight, packed.data_ptr(), bits});
  return packed;
}

Tensor dequantize(const Tensor& packed, ScalarType type) {
  const Call call("dequantize", packed);
  return call.result(dequantized(call, packed, "the weight", call.dtype(type, "dtype")));
}

}  // namespace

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

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<quantize>(library, "quantize(Tensor weight, int bits) -> Tensor");
  define<dequantize>(library, "dequantize(Tensor packed, ScalarType dtype) -> Tensor");
}

}  // namespace tigon
