// Turns the router's logits into each token's experts and their weights. See kernels/router/router.h.
#pragma once

#include "layers/call.h"

namespace tigon {

struct Routes {
  Tensor chosen;        // int32 [T, top_k]
  Tensor weights;       // fp32 [T, top_k]
  OptionalTensor load;  // fp32 [2, E]: each expert's token count and summed probability
};

// `valid` is a count of rows or a flag for each row. With a single row, both mean the same.
Routes route(const Call& call, const Array& logits, const OptionalTensor& valid, int64_t top_k,
             bool normalize, bool needs_load, const OptionalTensor& replayed);

// Returns the gradient of the logits.
Array route_gradient(const Call& call, const Array& logits, const Tensor& chosen, const Tensor& weights,
                     const Tensor& grad_weights, const OptionalTensor& grad_load, bool normalize);

}  // namespace tigon
