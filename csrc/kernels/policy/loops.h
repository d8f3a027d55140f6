#pragma once

#include "kernels/policy/policy.h"

namespace tigon {

struct PolicyRow {
  static constexpr float kMaxLogRatio = 20;
  static constexpr float kMaxMeanLogRatio = 10;
  static constexpr float kMaxKl = 10;

  PolicyLoss op;

  struct Term {
    float value = 0;
    float derivative = 0;  // with respect to the token's log-probability
    bool is_clipped = false;
  };

  // Unlike fminf and fmaxf, this clamp propagates a NaN.
  static TIGON_INLINE float clamped(float value, float low, float high) {
    return smaller(larger(value, low), high);
  }

  TIGON_INLINE Term policy(float advantage, float log_ratio) const {
    const PolicySettings& settings = op.settings;
    const float bounded = settings.by_sequence ? smaller(log_ratio, kMaxMeanLogRatio)
                                               : clamped(log_ratio, -kMaxLogRatio, kMaxLogRatio);
    const float ratio = expf(bounded);
    const float unclipped = -advantage * ratio;
    const float clipped = -advantage * clamped(ratio, 1 - settings.clip_low, 1 + settings.clip_high);
    const float value = larger(unclipped, clipped);
    if (advantage < 0 && settings.dual_clip > 0 && value > -advantage * settings.dual_clip)
      return {-advantage * settings.dual_clip, 0, true};
    if (clipped > unclipped) return {clipped, 0, true};
    return {unclipped, std::fabs(bounded - log_ratio) > 0 ? 0 : unclipped, false};
  }

  static TIGON_INLINE Term kl(float distance) {
    const float bounded = clamped(distance, -kMaxLogRatio, kMaxLogRatio);
    const float value = expm1f(bounded) - bounded;
    return value > kMaxKl ? Term{kMaxKl} : Term{value, -expm1f(bounded)};
  }

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t sequence) const {
    const int64_t first = larger<int64_t>(0, op.cu_seqlens[sequence]) + team.lane();
    const int64_t end = smaller<int64_t>(op.tokens, op.cu_seqlens[sequence + 1]);
    typename Team::Sum log_ratios = 0;
    typename Team::Sum counted = 0;
    for (int64_t token = first; op.settings.by_sequence && token < end; token += Team::size) {
      if (op.weights[token] == 0) continue;
      log_ratios += op.log_probs[token] - op.old[token];
      counted += 1;
    }
    const float mean = team.sum(log_ratios) / larger(1.0F, team.sum(counted));

    typename Team::Sum sums[kPolicyMetrics]{};
    for (int64_t token = first; token < end; token += Team::size) {
      const float weight = op.weights[token];
      op.grad_log_probs[token] = 0;
      if (weight == 0) continue;
      const float log_prob = op.log_probs[token];
      const float correction = op.corrections == nullptr ? 1.0F : op.corrections[token];
      const Term surrogate =
          policy(op.advantages[sequence], op.settings.by_sequence ? mean : log_prob - op.old[token]);
      const Term penalty = op.reference == nullptr ? Term{} : kl(op.reference[token] - log_prob);
      op.grad_log_probs[token] =
          weight * (correction * surrogate.derivative + op.settings.kl_weight * penalty.derivative);
      sums[kPolicyLoss] += weight * (correction * surrogate.value + op.settings.kl_weight * penalty.value -
                                     op.settings.entropy_weight * op.entropy[token]);
      sums[kPolicyKl] += penalty.value;
      sums[kPolicyEntropy] += op.entropy[token];
      sums[kPolicyClipped] += surrogate.is_clipped ? 1 : 0;
      sums[kPolicyRolloutGap] += std::fabs(op.old[token] - op.sampled[token]);
    }
    TIGON_UNROLL
    for (int metric = 0; metric < kPolicyMetrics; ++metric) {
      const float sum = team.sum(sums[metric]);
      if (team.lane() == 0) op.metrics[sequence * kPolicyMetrics + metric] = sum;
    }
  }
};

template <class Backend>
void run_loops(const PolicyLoss& op, const Backend& backend) {
  for_each_row(backend, op.sequences, op.tokens / larger<int64_t>(1, op.sequences), PolicyRow{op});
}

}  // namespace tigon
