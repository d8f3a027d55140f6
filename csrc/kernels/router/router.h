// Top-K routing of T tokens over E experts. A padding row chooses expert -1 with weight 0, and does not count
// in the load.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Computes p = softmax(logits) in fp32 and chooses the K largest, largest first. Ties go to the lowest index.
// The routing weights are p, divided by their sum if `normalize`. NaN logits give valid experts with NaN
// weights.
struct RouteForward {
  Matrix logits;         // [T, E]
  const int32_t* valid;  // optional: the number of rows before the padding
  int64_t top_k;
  bool normalize;
  int32_t* experts;  // [T, K] out
  float* weights;    // [T, K] out
  Matrix load;  // [T, 2E] fp32 out, optional: [1 where chosen | p], whose column sums give the balance loss
  bool valid_is_mask = false;  // If set, `valid` is [T] instead, with 0 for a padding row.
  // [T, K] optional, for routing replay: the experts to choose whatever the logits now say. A row with any
  // entry that is not an expert, such as -1, is routed by its logits.
  const int32_t* replayed = nullptr;
};
TIGON_KERNEL(RouteForward);

struct RouteBackward {
  Matrix logits;
  const int32_t* experts;
  const float* weights;
  const float* grad_weights;        // [T, K]
  const float* grad_probabilities;  // [E] optional: the gradient of p's column sums
  int64_t top_k;
  bool normalize;
  Matrix grad_logits;  // [T, E] out
};
TIGON_KERNEL(RouteBackward);

// Computes gradient[pair] = the sum of the partial gradients of that pair's slot, or 0 if it has no slot. A
// slot past the last gives NaN.
struct RoutingWeightsGradient {
  Matrix partials;              // [any, S] fp32
  const int32_t* slot_of_pair;  // [T * K]
  int64_t pairs;
  float* gradient;  // [T * K] out
};
TIGON_KERNEL(RoutingWeightsGradient);

}  // namespace tigon
