#pragma once

#include "core/access.h"
#include "kernels/sample/sample.h"

namespace tigon {

// Maps floats to integers in the same order.
TIGON_INLINE uint32_t ordinal(float value) {
  const auto bits = bit_cast<uint32_t>(value + 0.0F);
  return bits ^ ((bits >> 31) != 0 ? 0xffffffffU : 0x80000000U);
}

class GumbelNoise {
 public:
  static constexpr float kMost = 23.0F;  // -log(2^-33)

  TIGON_INLINE GumbelNoise(uint32_t low, uint32_t high, uint32_t count)
      : inner_(hash_bits(low + hash_bits(count))), outer_(hash_bits(high ^ hash_bits(inner_))) {}

  // Large noise comes from small draws, where a float is finest, so rare tokens get their true chance.
  TIGON_INLINE float operator()(uint32_t token) const {
    constexpr uint32_t kGoldenRatio = 0x9e3779b9U;
    const uint32_t bits = hash_bits(hash_bits(inner_ ^ (token * kGoldenRatio)) + outer_);
    return -logf(-log1pf(-smaller((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F)));
  }

 private:
  uint32_t inner_;
  uint32_t outer_;
};

template <class A, class Team>
class SampledRow {
 public:
  TIGON_INLINE SampledRow(const Sample& op, int64_t row)
      : op_(op), row_(row), sharpness_(op.how.temperature > 0 ? 1 / op.how.temperature : 1.0F) {
    for_own([&](float logit, int) { largest_ = maximum(largest_, logit); });
    largest_ = Team::max(largest_);
  }

  TIGON_INLINE void advance() const {
    const int count = op_.field(kDrawn, row_);
    const int token = draw(count);
    const float log_prob = score(element(op_.logits, row_, token)) - logf(mass_from(0));
    if (Team::lane() != 0) return;
    bool ends = count + 1 == op_.most;
    for (int64_t i = 0; i < op_.stop_count; ++i) ends = ends || token == op_.stops[i];
    op_.tokens[row_ * op_.most + count] = token;
    op_.log_probs[row_ * op_.most + count] = log_prob;
    op_.field(kDrawn, row_) = count + 1;
    op_.field(kLive, row_) = ends ? 0 : 1;
    op_.field(kToken, row_) = ends ? -1 : token;
    ++op_.field(kPosition, row_);
  }

 private:
  template <class Body>
  TIGON_INLINE void for_own(const Body& body) const {
    for (int col = Team::lane() * A::width; col < op_.logits.cols; col += Team::size * A::width) {
      const auto logits = A::load(op_.logits, row_, col);
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) body(logits[i], col + i);
    }
  }

  TIGON_INLINE float score(float logit) const { return (logit - largest_) * sharpness_; }

  template <class Term>
  TIGON_INLINE float sum_from(uint32_t least, const Term& term) const {
    typename Team::Sum sum = 0;
    for_own([&](float logit, int) { sum += ordinal(logit) >= least ? term(logit) : 0.0F; });
    return Team::sum(sum);
  }

  TIGON_INLINE float mass_from(uint32_t least) const {
    return sum_from(least, [&](float logit) { return exponential(score(logit)); });
  }

  // The highest ordinal that `suffices`, bit by bit. Sorting the row would cost more.
  template <class Suffices>
  TIGON_INLINE uint32_t highest(const Suffices& suffices) const {
    const int lowest_bit = op_.logits.dtype == DType::bf16 ? 16 : 0;
    uint32_t found = 0;
    for (int bit = 31; bit >= lowest_bit; --bit) {
      if (suffices(found | 1U << bit)) found |= 1U << bit;
    }
    return found;
  }

  TIGON_INLINE uint32_t least_kept() const {
    const Sampling& how = op_.how;
    if (how.temperature == 0) return ordinal(largest_);
    uint32_t least = 0;
    if (how.top_k > 0 && how.top_k < op_.logits.cols) {
      const auto wanted = static_cast<float>(how.top_k);
      least = highest([&](uint32_t from) { return sum_from(from, [](float) { return 1.0F; }) >= wanted; });
    }
    if (how.top_p >= 1) return least;
    const float wanted = how.top_p * mass_from(least);
    return highest([&](uint32_t from) { return mass_from(from) >= wanted; });
  }

  TIGON_INLINE int draw(int count) const {
    const uint32_t least = least_kept();
    const GumbelNoise noise(op_.field(kSeedLow, row_), op_.field(kSeedHigh, row_), count);
    const auto none = static_cast<float>(op_.logits.cols);
    float best = -INFINITY;
    float token = none;  // Exact, since V is below 2^24.
    for_own([&](float logit, int candidate) {
      if (ordinal(logit) < least || score(logit) + GumbelNoise::kMost < best) return;
      const float value = score(logit) + (op_.how.temperature > 0 ? noise(candidate) : 0.0F);
      if (value > best) {
        best = value;
        token = static_cast<float>(candidate);
      }
    });
    const float overall = Team::max(best);
    token = -Team::max(best == overall ? -token : -none);
    return token < none ? static_cast<int>(token) : 0;
  }

  const Sample& op_;
  int64_t row_;
  float sharpness_;
  float largest_ = -INFINITY;
};

template <class A, class Team>
TIGON_INLINE void sample_row(const Sample& op, int64_t row) {
  const int count = op.field(kDrawn, row);
  if (op.field(kLive, row) != 0 && count >= 0 && count < op.most) SampledRow<A, Team>(op, row).advance();
}

}  // namespace tigon
