// The blocks that consist of dense projections.
#pragma once

#include "layers/block.h"

namespace tigon {

// Projects norm(x), and sets x aside as the residual. Its parameters are the norm's weight and bias, and then
// the projections'. It saves x, and recomputes the norm.
std::unique_ptr<Block> make_norm_linear(const NormLinearSpec& spec, Parameters& parameters);

// Computes residual + projection(activation(x)). It saves x if the backward pass reads that.
std::unique_ptr<Block> make_linear(const ActivationLinearSpec& spec, Parameters& parameters);

// Computes x + down(activation(up(norm(x)))). It saves x, and unless it recomputes, the activation's input.
std::unique_ptr<Block> make_mlp(const MlpSpec& spec, Parameters& parameters);

}  // namespace tigon
