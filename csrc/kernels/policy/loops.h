#pragma once

#include "kernels/policy/policy.h"

namespace tigon {

struct PolicyRow {
  static constexpr float kMostLogRatio = 20;
  static constexpr float kMostMeanLogRatio = 10;
  static constexpr float kMostKl = 10;

  PolicyLoss op;

  struct Term {
    float value = 0;
    float slope = 0;  // by the token's log-probability
    bool is_clipped = false;
  };

  // Unlike fminf and fmaxf, it keeps a NaN.
  static TIGON_INLINE float clamped(float value, float least, float most) {
    return smaller(larger(value, least), most);
  }

  TIGON_INLINE Term policy(float advantage, float log_ratio) const {
    const PolicySettings& how = op.settings;
    const float bounded = how.by_sequence ? smaller(log_ratio, kMostMeanLogRatio)
                                          : clamped(log_ratio, -kMostLogRatio, kMostLogRatio);
    const float ratio = expf(bounded);
    const float plain = -advantage * ratio;
    const float clipped = -advantage * clamped(ratio, 1 - how.clip_low, 1 + how.clip_high);
    const float value = larger(plain, clipped);
    if (advantage < 0 && how.dual_clip > 0 && value > -advantage * how.dual_clip)
      return {-advantage * how.dual_clip, 0, true};
    if (clipped > plain) return {clipped, 0, true};
    return {plain, std::fabs(bounded - log_ratio) > 0 ? 0 : plain, false};
  }

  static TIGON_INLINE Term kl(float distance) {
    const float bounded = clamped(distance, -kMostLogRatio, kMostLogRatio);
    const float value = expm1f(bounded) - bounded;
    return value > kMostKl ? Term{kMostKl} : Term{value, -expm1f(bounded)};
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

    typename Team::Sum sums[kPolicyFigures]{};
    for (int64_t token = first; token < end; token += Team::size) {
      const float weight = op.weights[token];
      op.grad_log_probs[token] = 0;
      if (weight == 0) continue;
      const float log_prob = op.log_probs[token];
      const float correction = op.corrections == nullptr ? 1.0F : op.corrections[token];
      const Term own =
          policy(op.advantages[sequence], op.settings.by_sequence ? mean : log_prob - op.old[token]);
      const Term distance = op.reference == nullptr ? Term{} : kl(op.reference[token] - log_prob);
      op.grad_log_probs[token] = weight * (correction * own.slope + op.settings.kl_weight * distance.slope);
      sums[kPolicyLoss] += weight * (correction * own.value + op.settings.kl_weight * distance.value -
                                     op.settings.entropy_weight * op.entropy[token]);
      sums[kPolicyKl] += distance.value;
      sums[kPolicyEntropy] += op.entropy[token];
      sums[kPolicyClipped] += own.is_clipped ? 1 : 0;
      sums[kPolicyGap] += std::fabs(op.old[token] - op.drawn[token]);
    }
    TIGON_UNROLL
    for (int figure = 0; figure < kPolicyFigures; ++figure) {
      const float sum = team.sum(sums[figure]);
      if (team.lane() == 0) op.figures[sequence * kPolicyFigures + figure] = sum;
    }
  }
};

template <class Backend>
void run_loops(const PolicyLoss& op, const Backend& backend) {
  for_each_row(backend, op.sequences, op.tokens / larger<int64_t>(1, op.sequences), PolicyRow{op});
}

}  // namespace tigon
