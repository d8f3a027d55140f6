#include "layers/fp8/scaled_mm.h"

#include <array>

#include "kernels/add/add.h"

namespace tigon {

using torch::stable::detail::from;
using torch::stable::detail::to;

Tensor view_bytes(const Fp8Data& buffer, int64_t offset, ScalarType type, const Shape& sizes,
                  const Shape& strides) {
  const Tensor& owner = buffer.tensor();
  const int32_t device_type = owner.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  // The stable ABI of torch 2.10 has no function for E8M0's code, but a dtype's code is its enumerator.
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      buffer.data + offset, std::ssize(sizes), sizes.data(), strides.data(), 0, static_cast<int32_t>(type),
      device_type, owner.get_device_index(), &handle));
  return Tensor(handle);
}

void scaled_mm(const ScaledOperand& a, const ScaledOperand& b, bool fast_accumulation, const Array& out) {
  const StableIValue none = from(std::nullopt);  // for the bias, the result's scale and its dtype
  std::array stack{from(a.data), from(b.data), from(a.scales),          from(b.scales),    none,
                   none,         none,         from(fast_accumulation), from(out.tensor())};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::_scaled_mm", "out", stack.data(), TORCH_ABI_VERSION));
  to<Tensor>(stack[0]);  // This releases the handle of the result.
}

void scaled_wgrad(const Call& call, const ScaledOperand& a, const ScaledOperand& b, const Sink& sink) {
  const Array& out = sink.gradient;
  const int64_t rows = a.data.size(0);
  const DType dtype = out.dtype == DType::bf16 ? DType::bf16 : DType::f32;
  // A wgrad's terms may all have one sign, so its sum needs every bit.
  if (!sink.accumulate && rows == out.rows && dtype == out.dtype && out.rows_aligned(8))
    return scaled_mm(a, b, /*fast_accumulation=*/false, out);
  const Array wgrad = call.empty(rows, out.cols, dtype);
  scaled_mm(a, b, /*fast_accumulation=*/false, wgrad);
  call.launch(
      Add{.a = wgrad.row_range(rows - out.rows, out.rows), .b = sink.accumulate ? out : Array{}, .out = out});
}

Array scaled_grouped_mm(const Call& call, const ScaledOperand& a, const ScaledOperand& b,
                        const Tensor& ends) {
  const StableIValue none = from(std::nullopt);  // as above
  std::array stack{from(a.data), from(b.data), from(a.scales), from(b.scales), from(OptionalTensor(ends)),
                   none,         none,         none,           from(false)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::_scaled_grouped_mm", "", stack.data(), TORCH_ABI_VERSION));
  return call.input(to<Tensor>(stack[0]), "the result of torch's grouped GEMM");
}

}  // namespace tigon
