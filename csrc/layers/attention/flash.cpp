#include "layers/attention/flash.h"

#include <torch/csrc/stable/ops.h>

#include <array>

#include "layers/torch_cuda.h"

namespace tigon {
namespace {

Tensor split_heads(const Array& array, int64_t head_dim) {
  return array.view({array.rows, array.cols / head_dim, head_dim}, {array.stride, head_dim, 1});
}

Tensor merge_heads(const Tensor& tensor) { return torch::stable::flatten(tensor, 1, 2); }

// A max_seqlen of 1 would select PyTorch's decoding kernel, whose lse has a different layout.
int64_t max_seqlen(const AttentionInputs& inputs) { return larger<int64_t>(inputs.max_seqlen, 2); }

// With fewer queries than keys, PyTorch aligns the causal mask at each sequence's end, as ours is.
AtenTensorHandle query_offsets(const AttentionInputs& inputs) {
  return (inputs.forest != nullptr ? inputs.cu_seqlens_q : inputs.cu_seqlens).tensor().get();
}

}  // namespace

std::tuple<Tensor, Tensor> flash_forward(const Call& call, const AttentionInputs& inputs) {
  const int64_t head_dim = inputs.head_dim;
  call.require(head_dim % 8 == 0, "the head dimension is ", head_dim,
               ", but must be a multiple of 8 on a GPU");
  AtenTensorHandle cu_seqlens = inputs.cu_seqlens.tensor().get();
  AtenTensorHandle cu_seqlens_q = query_offsets(inputs);
  double scale = inputs.scale;
  std::array<AtenTensorHandle, 5> handles{};
  TORCH_ERROR_CODE_CHECK(TIGON_TORCH_CUDA(aoti_torch_cuda__flash_attention_forward)(
      split_heads(inputs.q, head_dim).get(), split_heads(inputs.k, head_dim).get(),
      split_heads(inputs.v, head_dim).get(), &cu_seqlens_q, &cu_seqlens, max_seqlen(inputs),
      max_seqlen(inputs),
      /*dropout=*/0.0, inputs.causal,
      /*return_debug_mask=*/0, &scale, nullptr, nullptr, nullptr, nullptr, &handles[0], &handles[1],
      &handles[2], &handles[3], &handles[4]));
  const std::vector<Tensor> results(handles.begin(), handles.end());
  return {merge_heads(results[0]), results[1]};
}

AttentionGradients flash_backward(const Call& call, const AttentionInputs& inputs, const Array& out,
                                  const Tensor& lse, const Array& grad_out) {
  const int64_t head_dim = inputs.head_dim;
  AtenTensorHandle cu_seqlens = inputs.cu_seqlens.tensor().get();
  AtenTensorHandle cu_seqlens_q = query_offsets(inputs);
  double scale = inputs.scale;
  const Tensor no_dropout_state = call.empty({2}, ScalarType::UInt64);
  std::array<AtenTensorHandle, 3> handles{};
  TORCH_ERROR_CODE_CHECK(TIGON_TORCH_CUDA(aoti_torch_cuda__flash_attention_backward)(
      split_heads(grad_out, head_dim).get(), split_heads(inputs.q, head_dim).get(),
      split_heads(inputs.k, head_dim).get(), split_heads(inputs.v, head_dim).get(),
      split_heads(out, head_dim).get(), lse.get(), cu_seqlens_q, cu_seqlens, max_seqlen(inputs),
      max_seqlen(inputs), /*dropout=*/0.0, inputs.causal, no_dropout_state.get(), no_dropout_state.get(),
      &scale, nullptr, nullptr, &handles[0], &handles[1], &handles[2]));
  const std::vector<Tensor> results(handles.begin(), handles.end());
  return {call.input(merge_heads(results[0]), "grad_q"), call.input(merge_heads(results[1]), "grad_k"),
          call.input(merge_heads(results[2]), "grad_v")};
}

}  // namespace tigon
