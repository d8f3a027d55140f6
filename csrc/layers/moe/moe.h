// The feed-forward block of an MoE layer, for a rank that holds all its experts.
#pragma once

#include "layers/block.h"

namespace tigon {

// Computes x + experts(norm(x)) + sigmoid(gate(norm(x))) * shared(norm(x)). Its parameters are the norm's,
// the router's, the shared expert's gate, up and down projections if it has one, and the experts' gate_up and
// down.
std::unique_ptr<Block> make_moe(const MoeSpec& spec, Parameters& parameters);

}  // namespace tigon
