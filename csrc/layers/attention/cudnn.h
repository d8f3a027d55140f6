// cuDNN's attention, which serves the library path. Each function returns nothing unless the kernel table
// chooses cuDNN and cuDNN has a plan. The table's next row then serves.
#pragma once

#include "layers/attention/kernels.h"

namespace tigon {

std::optional<std::tuple<Tensor, Tensor>> cudnn_forward(const Call& call, const AttentionInputs& inputs);
std::optional<AttentionGradients> cudnn_backward(const Call& call, const AttentionInputs& inputs,
                                                 const AttentionBackwardInputs& backward,
                                                 const AttentionGradients& destinations);

}  // namespace tigon
