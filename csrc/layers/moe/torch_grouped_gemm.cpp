#include "layers/moe/torch_grouped_gemm.h"

#include <torch/csrc/stable/ops.h>

#include <array>

#include "core/access.h"
#include "core/kernel_table.h"
#include "kernels/gemm/store_wgrad.h"

namespace tigon {

std::optional<TorchGroupedGemm> TorchGroupedGemm::if_chosen(const Call& call, const Values<int32_t>& offsets,
                                                            std::initializer_list<Matrix> operands) {
  constexpr int64_t kMaxGroups = 1023;
  if (call.gpu() == nullptr || kernels_for(Operator::grouped_gemm, *call.gpu()) != Kernels::torch)
    return std::nullopt;
  // For other dtypes, torch reads the offsets back to the host and runs a GEMM for each group.
  if (!all_bf16(operands) || !all_aligned(operands, 8) || offsets.size - 1 > kMaxGroups) return std::nullopt;
  return TorchGroupedGemm(call, offsets);
}

TorchGroupedGemm::TorchGroupedGemm(const Call& call, const Values<int32_t>& offsets)
    : call_(call), groups_{offsets.data, offsets.size - 1}, ends_(offsets.tensor()) {
  ends_ = torch::stable::narrow(ends_, 0, 1, groups_.count);
}

Array TorchGroupedGemm::gemm(const Array& a, const Array& b, bool transposed) const {
  const int64_t height = b.rows / groups_.count;
  const int64_t group_stride = height * b.stride;
  return grouped_mm(a.tensor(), transposed
                                    ? b.view({groups_.count, b.cols, height}, {group_stride, 1, b.stride})
                                    : b.view({groups_.count, height, b.cols}, {group_stride, b.stride, 1}));
}

void TorchGroupedGemm::wgrad(const Array& a, const Array& b, const Sink& sink) const {
  if (!sink.wanted()) return;
  [[maybe_unused]] const Array result = grouped_mm(a.transposed(), b.tensor());
#ifdef TIGON_WITH_CUDA
  run(StoreGroupedWgrad{result, groups_, sink.accumulate, sink.gradient}, *call_.gpu());
#endif
}

Array TorchGroupedGemm::grouped_mm(const Tensor& a, const Tensor& b) const {
  using torch::stable::detail::from;
  std::array<StableIValue, 5> stack{from(a), from(b), from(OptionalTensor(ends_)),
                                    /*bias=*/from(std::nullopt), /*out_dtype=*/from(std::nullopt)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::_grouped_mm", "", stack.data(), TORCH_ABI_VERSION));
  return call_.output(torch::stable::detail::to<Tensor>(stack[0]), "the result of a grouped GEMM");
}

}  // namespace tigon
