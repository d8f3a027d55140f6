// Top-K routing of T tokens over E experts. Spare rows choose expert -1 with weight 0, and count in nothing.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// p = softmax(logits) in fp32. The K largest are chosen, largest first, and ties go to the lowest index.
// Their weights are p, divided by their sum if `normalize`. NaN logits give valid experts with NaN weights.
struct RouteForward {
  Matrix logits;        // [T, E]
  const int32_t* live;  // optional: one value, from which rows are spare
  int64_t top_k;
  bool normalize;
  int32_t* experts;  // [T, K] out
  float* weights;    // [T, K] out
  Matrix load;  // [T, 2E] fp32 out, optional: [1 where chosen | p], whose column sums give the balance loss
  bool live_by_row = false;  // `live` is then [T], with 0 for a spare row.
  // [T, K] optional: choices to make again, whatever the logits now say. A row with any that is no expert,
  // such as -1, chooses for itself.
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

}  // namespace tigon
