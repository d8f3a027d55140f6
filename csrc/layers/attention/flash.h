// PyTorch's variable-length FlashAttention, which serves fp16, and large heads on the portable path.
#pragma once

#include "layers/attention/kernels.h"

namespace tigon {

std::tuple<Tensor, Tensor> flash_forward(const Call& call, const AttentionInputs& inputs);
AttentionGradients flash_backward(const Call& call, const AttentionInputs& inputs, const Array& out,
                                  const Tensor& lse, const Array& grad_out);

}  // namespace tigon
