// The operators that convert weights to 4 bits, 8 bits or FP8.
#include "kernels/quantize/quantize.h"
#include "layers/fp8/operands.h"
#include "layers/linear/quantized.h"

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

void fp8_cast_weights(const std::vector<Tensor>& tensors, const Tensor& copy, const std::string& recipe) {
  const Call call("fp8_cast_weights", copy);
  Fp8Weights::of(call, recipe, tensors, copy).fill_copy();
}

std::string fp8_kernels(const Tensor& probe, const std::string& recipe, bool is_grouped) {
  const Kernels kernels = Fp8Recipe::named(Call("fp8_kernels", probe), recipe, is_grouped).kernels;
  if (kernels == Kernels::emulated) return "emulated";
  return kernels == Kernels::sm90 ? "sm90" : "torch";
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<quantize>(library, "quantize(Tensor weight, int bits) -> Tensor");
  define<dequantize>(library, "dequantize(Tensor packed, ScalarType dtype) -> Tensor");
  define<fp8_cast_weights>(library, "fp8_cast_weights(Tensor[] weights, Tensor(a!) copy, str recipe) -> ()");
  define<fp8_kernels>(library, "fp8_kernels(Tensor probe, str recipe, bool is_grouped) -> str");
}

}  // namespace tigon
