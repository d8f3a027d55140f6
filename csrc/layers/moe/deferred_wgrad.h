// An expert weight's wgrad GEMM for several backward passes at once, which reads and writes the sink once.
#pragma once

#include <span>

#include "layers/sinks.h"

namespace tigon {

// One backward pass's term of the sum. The operands are either FP8 columnwise data, or matrices.
struct DeferredWgrad {
  Tensor offsets;  // the plan's
  Tensor gradient;
  Tensor input;
  OptionalTensor gradient_amax;  // only in FP8
  // A matrix with a row for each token comes with the plan's token of each slot.
  OptionalTensor gradient_tokens;
  OptionalTensor input_tokens;
};

// Computes sink (+)= the sum of the terms. `by_size` may come from the plan of any of them.
void sum_expert_wgrads(const Call& call, std::span<const DeferredWgrad> terms, const Values<int32_t>& by_size,
                       const Sink& sink);

}  // namespace tigon
