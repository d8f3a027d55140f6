// Softmax over R rows of V logits. Rows are padded: they start on 16 bytes, and may be read and written up to
// the next multiple of 8 elements.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// loss[r] = weight[r] * ((1 - smoothing) * -log p[target] + smoothing * mean_v(-log p[v])).
// A negative target marks a padding row, which gives zeros. A target past the end gives a NaN loss.
// With `differentiate`, each row is replaced by its loss's gradient; it is still read from memory only once.
struct CrossEntropy {
  Matrix logits;           // [R, V]
  const int32_t* targets;  // [R]
  const float* weights;    // [R] optional
  float smoothing;
  bool differentiate;
  float* results;  // [R, 2] out: the loss, and 1 if the first largest logit is the target's
};
TIGON_KERNEL(CrossEntropy);

// One row's softmax statistics over a vocabulary shard, with z = logits / temperature. The statistics of
// several shards merge exactly, since lse carries both the shard's maximum and its sum.
struct SoftmaxStats {
  float lse;       // log sum_v exp z[v]
  float target;    // z[target], or 0 if the target is in another shard
  float expected;  // sum_v softmax(z)[v] * z[v]
};

struct SoftmaxShard {
  Matrix logits;           // [R, V] for tokens [first_token, first_token + V)
  const int32_t* targets;  // [R]
  int64_t first_token;
  float temperature;
};

struct SoftmaxStatsForward {
  SoftmaxShard shard;
  SoftmaxStats* stats;  // [R] out
};
TIGON_KERNEL(SoftmaxStatsForward);

// Replaces the logits by their gradient.
struct SoftmaxStatsBackward {
  SoftmaxShard shard;
  const SoftmaxStats* stats;
  const SoftmaxStats* grad_stats;
};
TIGON_KERNEL(SoftmaxStatsBackward);

}  // namespace tigon
