#pragma once

#include <bit>

#include "core/access.h"
#include "kernels/sample/sample.h"

namespace tigon {

// Maps floats to unsigned integers that sort in the same order.
TIGON_INLINE uint32_t sort_key(float value) {
  const auto bits = bit_cast<uint32_t>(value + 0.0F);
  return bits ^ ((bits >> 31) != 0 ? 0xffffffffU : 0x80000000U);
}

class GumbelNoise {
 public:
  TIGON_INLINE GumbelNoise(uint32_t low, uint32_t high, uint32_t count)
      : inner_(hash_bits(low + hash_bits(count))), outer_(hash_bits(high ^ hash_bits(inner_))) {}

  TIGON_INLINE uint32_t bits_of(uint32_t token) const {
    constexpr uint32_t kGoldenRatio = 0x9e3779b9U;
    return hash_bits(hash_bits(inner_ ^ (token * kGoldenRatio)) + outer_);
  }

  // The noise is below -log of the uniform value, and that value's leading zeros bound it without a
  // logarithm.
  static TIGON_INLINE float upper_bound(uint32_t bits) {
    constexpr float kAboveLog2 = 0.7F;
    return kAboveLog2 * static_cast<float>(std::countl_zero(bits) + 1);
  }

  // Large noise comes from small uniform values, where floats are densest, so rare tokens get their true
  // probability.
  static TIGON_INLINE float value(uint32_t bits) {
    return -logf(-log1pf(-smaller((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F)));
  }

 private:
  uint32_t inner_;
  uint32_t outer_;
};

template <class A, class Team>
class RowSampler {
 public:
  TIGON_INLINE RowSampler(const Sample& op, int64_t row)
      : op_(op),
        row_(row),
        inv_temperature_(op.sampling.temperature > 0 ? 1 / op.sampling.temperature : 1.0F) {
    for_each_own_logit([&](float logit, int) { max_logit_ = maximum(max_logit_, logit); });
    max_logit_ = Team::max(max_logit_);
  }

  TIGON_INLINE void advance() const {
    const int count = op_.field(kGenerated, row_);
    const int token = sample_token(count);
    const float log_prob = score(element(op_.logits, row_, token)) - logf(mass_from(0));
    if (Team::lane() != 0) return;
    bool is_finished = count + 1 == op_.max_new_tokens;
    for (int64_t i = 0; i < op_.stop_count; ++i) is_finished = is_finished || token == op_.stop_tokens[i];
    op_.tokens[row_ * op_.max_new_tokens + count] = token;
    op_.log_probs[row_ * op_.max_new_tokens + count] = log_prob;
    op_.field(kGenerated, row_) = count + 1;
    op_.field(kActive, row_) = is_finished ? 0 : 1;
    op_.field(kToken, row_) = is_finished ? -1 : token;
    ++op_.field(kPosition, row_);
  }

 private:
  static constexpr int kRound = Team::size * A::width;  // the logits that the team loads at once

  template <class Body>
  TIGON_INLINE void for_each_own_logit(const Body& body) const {
    for_each_own_logit(0, op_.logits.cols, body);
  }

  template <class Body>
  TIGON_INLINE void for_each_own_logit(int begin, int64_t end, const Body& body) const {
    for (int col = begin + Team::lane() * A::width; col < end; col += kRound) {
      const auto logits = A::load(op_.logits, row_, col);
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) body(logits[i], col + i);
    }
  }

  TIGON_INLINE float score(float logit) const { return (logit - max_logit_) * inv_temperature_; }

  template <class Term>
  TIGON_INLINE float sum_from(uint32_t threshold, const Term& term) const {
    typename Team::Sum sum = 0;
    for_each_own_logit([&](float logit, int) { sum += sort_key(logit) >= threshold ? term(logit) : 0.0F; });
    return Team::sum(sum);
  }

  TIGON_INLINE float mass_from(uint32_t threshold) const {
    return sum_from(threshold, [&](float logit) { return exponential(score(logit)); });
  }

  // Returns the highest key that satisfies `suffices`, by a bitwise binary search. Sorting the row would cost
  // more.
  template <class Suffices>
  TIGON_INLINE uint32_t highest_key(const Suffices& suffices) const {
    const int lowest_bit = op_.logits.dtype == DType::bf16 ? 16 : 0;
    uint32_t found = 0;
    for (int bit = 31; bit >= lowest_bit; --bit) {
      if (suffices(found | 1U << bit)) found |= 1U << bit;
    }
    return found;
  }

  // Returns the sort key of the smallest logit that top-k and top-p keep.
  TIGON_INLINE uint32_t find_threshold() const {
    const Sampling& sampling = op_.sampling;
    if (sampling.temperature == 0) return sort_key(max_logit_);
    uint32_t threshold = 0;
    if (sampling.top_k > 0 && sampling.top_k < op_.logits.cols) {
      const auto wanted = static_cast<float>(sampling.top_k);
      threshold =
          highest_key([&](uint32_t from) { return sum_from(from, [](float) { return 1.0F; }) >= wanted; });
    }
    if (sampling.top_p >= 1) return threshold;
    const float wanted = sampling.top_p * mass_from(threshold);
    return highest_key([&](uint32_t from) { return mass_from(from) >= wanted; });
  }

  TIGON_INLINE int sample_token(int count) const {
    const uint32_t threshold = find_threshold();
    const GumbelNoise noise(op_.field(kSeedLow, row_), op_.field(kSeedHigh, row_), count);
    const auto none = static_cast<float>(op_.logits.cols);
    float best = -INFINITY;
    float token = none;  // A float holds the index exactly, since V is below 2^24.
    float to_beat = -INFINITY;
    const auto consider = [&](float logit, int candidate) {
      if (sort_key(logit) < threshold) return;
      const uint32_t bits = noise.bits_of(candidate);
      if (score(logit) + GumbelNoise::upper_bound(bits) < to_beat) return;
      const float value = score(logit) + (op_.sampling.temperature > 0 ? GumbelNoise::value(bits) : 0.0F);
      if (value > best) {
        best = value;
        token = static_cast<float>(candidate);
        to_beat = maximum(to_beat, value);
      }
    };
    // The whole team's best of the first round is so high that few later tokens need their logarithms.
    for_each_own_logit(0, smaller<int64_t>(kRound, op_.logits.cols), consider);
    to_beat = Team::max(best);
    for_each_own_logit(kRound, op_.logits.cols, consider);
    const float team_best = Team::max(best);
    token = -Team::max(best == team_best ? -token : -none);
    return token < none ? static_cast<int>(token) : 0;
  }

  const Sample& op_;
  int64_t row_;
  float inv_temperature_;
  float max_logit_ = -INFINITY;
};

template <class A, class Team>
TIGON_INLINE void sample_row(const Sample& op, int64_t row) {
  const int count = op.field(kGenerated, row);
  if (op.field(kActive, row) != 0 && count >= 0 && count < op.max_new_tokens)
    RowSampler<A, Team>(op, row).advance();
}

}  // namespace tigon
