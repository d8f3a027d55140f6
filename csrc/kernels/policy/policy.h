// GRPO's loss and its gradient, over the L tokens of S completions. For a token with advantage A:
//   ratio  = exp(clamp(log_prob - old, -20, 20)), or exp(min(10, the completion's mean of log_prob - old))
//   policy = max(-A ratio, -A clamp(ratio, 1 - clip_low, 1 + clip_high)), and at most -A dual_clip if A < 0
//   kl     = min(10, exp(d) - d - 1),   d = clamp(reference - log_prob, -20, 20)
//   loss   = weight * (correction * policy + kl_weight * kl - entropy_weight * entropy)
// As in GSPO's token form, a completion's ratio gives each token the gradient of its own log_prob alone.
// Tokens of weight 0 count in no mean and no metric.
#pragma once

#include "core/arithmetic.h"
#include "core/backend.h"

namespace tigon {

struct PolicySettings {
  float clip_low;
  float clip_high;
  float dual_clip;  // 0 for none
  float kl_weight;
  float entropy_weight;
  bool by_sequence;
};

// Each metric is a sum over a completion's tokens. Only the loss is weighted.
enum PolicyMetric : int64_t {
  kPolicyLoss,
  kPolicyKl,
  kPolicyEntropy,
  kPolicyClipped,
  kPolicyRolloutGap,  // |old - sampled|
  kPolicyMetrics,
};

struct PolicyLoss {
  PolicySettings settings;
  const int32_t* cu_seqlens;  // [S + 1], from 0 to L
  int64_t sequences;
  int64_t tokens;
  const float* advantages;   // [S]
  const float* log_probs;    // [L]
  const float* entropy;      // [L]
  const float* old;          // [L] the log-probs before the first update on these completions
  const float* sampled;      // [L] the log-probs that the rollout sampled with
  const float* reference;    // [L] optional
  const float* weights;      // [L]
  const float* corrections;  // [L] optional
  float* metrics;            // [S, kPolicyMetrics] out
  float* grad_log_probs;     // [L] out
};
TIGON_KERNEL(PolicyLoss);

}  // namespace tigon
