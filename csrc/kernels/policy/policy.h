// GRPO's loss and its gradient, over the L tokens of S completions. For a token with advantage A:
//   ratio  = exp(clamp(log_prob - old, -20, 20)), or exp(min(10, the completion's mean of log_prob - old))
//   policy = max(-A ratio, -A clamp(ratio, 1 - clip_low, 1 + clip_high)), and at most -A dual_clip if A < 0
//   kl     = min(10, exp(d) - d - 1),   d = clamp(reference - log_prob, -20, 20)
//   loss   = weight * (correction * policy + kl_weight * kl - entropy_weight * entropy)
// As in GSPO's token form, a completion's ratio gives each token the gradient of its own log_prob alone.
// Tokens of weight 0 count in no mean and no figure.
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

// Sums over a completion's tokens. Only the loss is weighted.
enum PolicyFigure : int64_t {
  kPolicyLoss,
  kPolicyKl,
  kPolicyEntropy,
  kPolicyClipped,
  kPolicyGap,  // |old - drawn|
  kPolicyFigures,
};

struct PolicyLoss {
  PolicySettings settings;
  const int32_t* cu_seqlens;  // [S + 1], from 0 to L
  int64_t sequences;
  int64_t tokens;
  const float* advantages;   // [S]
  const float* log_probs;    // [L], as are all below but the figures
  const float* entropy;      //
  const float* old;          // from before the first update on these completions
  const float* drawn;        // as the rollout gave them
  const float* reference;    // optional
  const float* weights;      //
  const float* corrections;  // optional
  float* figures;            // [S, kPolicyFigures] out
  float* grad_log_probs;     // out
};
TIGON_KERNEL(PolicyLoss);

}  // namespace tigon
