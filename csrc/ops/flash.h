// PyTorch's variable-length FlashAttention, which serves bf16 and fp16 on every GPU.
#pragma once

#include "ops/call.h"

namespace tigon {

struct AttentionInputs {
  Array q;
  Array k;
  Array v;
  Values<int32_t> starts;
  int64_t longest;
  int64_t head_size;
  double scale;
  bool causal;
};

struct AttentionGradients {
  Array q;
  Array k;
  Array v;
};

// Returns the output, [T, H d], and the softmax's log-sums, [H, T].
std::tuple<Tensor, Tensor> flash_forward(const Call& call, const AttentionInputs& inputs);
AttentionGradients flash_backward(const Call& call, const AttentionInputs& inputs, const Array& out,
                                  const Tensor& log_sums, const Array& grad_out);

}  // namespace tigon
