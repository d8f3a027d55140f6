#include "ops/attention/flash.h"

#include <torch/csrc/stable/ops.h>

#include <array>

#include "ops/torch_cuda.h"

namespace tigon {
namespace {

Tensor by_head(const Array& array, int64_t size) {
  return array.view({array.rows, array.cols / size, size}, {array.stride, size, 1});
}

Tensor merge_heads(const Tensor& tensor) { return torch::stable::flatten(tensor, 1, 2); }

// A length of 1 would select the decoding kernel, whose log-sums are laid out differently.
int64_t max_seqlen(const AttentionInputs& inputs) { return larger<int64_t>(inputs.max_seqlen, 2); }

}  // namespace

std::tuple<Tensor, Tensor> flash_forward(const Call& call, const AttentionInputs& inputs) {
  const int64_t size = inputs.head_size;
  call.require(size % 8 == 0, "the head size is ", size, ", but must be a multiple of 8 on a GPU");
  AtenTensorHandle cu_seqlens = inputs.cu_seqlens.tensor().get();
  double scale = inputs.scale;
  std::array<AtenTensorHandle, 5> handles{};
  TORCH_ERROR_CODE_CHECK(TIGON_TORCH_CUDA(aoti_torch_cuda__flash_attention_forward)(
      by_head(inputs.q, size).get(), by_head(inputs.k, size).get(), by_head(inputs.v, size).get(),
      &cu_seqlens, &cu_seqlens, max_seqlen(inputs), max_seqlen(inputs), /*dropout=*/0.0, inputs.causal,
      /*return_debug_mask=*/0, &scale, nullptr, nullptr, nullptr, nullptr, &handles[0], &handles[1],
      &handles[2], &handles[3], &handles[4]));
  const std::vector<Tensor> results(handles.begin(), handles.end());
  return {merge_heads(results[0]), results[1]};
}

AttentionGradients flash_backward(const Call& call, const AttentionInputs& inputs, const Array& out,
                                  const Tensor& lse, const Array& grad_out) {
  const int64_t size = inputs.head_size;
  AtenTensorHandle cu_seqlens = inputs.cu_seqlens.tensor().get();
  double scale = inputs.scale;
  const Tensor no_dropout_state = call.empty({2}, ScalarType::UInt64);
  std::array<AtenTensorHandle, 3> handles{};
  TORCH_ERROR_CODE_CHECK(TIGON_TORCH_CUDA(aoti_torch_cuda__flash_attention_backward)(
      by_head(grad_out, size).get(), by_head(inputs.q, size).get(), by_head(inputs.k, size).get(),
      by_head(inputs.v, size).get(), by_head(out, size).get(), lse.get(), cu_seqlens, cu_seqlens,
      max_seqlen(inputs), max_seqlen(inputs), /*dropout=*/0.0, inputs.causal, no_dropout_state.get(),
      no_dropout_state.get(), &scale, nullptr, nullptr, &handles[0], &handles[1], &handles[2]));
  const std::vector<Tensor> results(handles.begin(), handles.end());
  return {call.input(merge_heads(results[0]), "grad_q"), call.input(merge_heads(results[1]), "grad_k"),
          call.input(merge_heads(results[2]), "grad_v")};
}

}  // namespace tigon
