#pragma once

#include <climits>

#include "core/access.h"
#include "kernels/router/router.h"

namespace tigon {

// One lane's share of a token's logits. The top-k search reads it k times, so a GPU holds it in kRegisters
// registers. With none, each pass reads memory.
template <class Team, int kRegisters>
class LaneLogits {
 public:
  TIGON_INLINE LaneLogits(const Matrix& all, int64_t token) : row_(all.block(token, 0, 1, all.cols)) {
    TIGON_UNROLL
    for (int i = 0; i < kRegisters; ++i) held_[i] = has(i) ? (*this)[expert(i)] : 0.0F;
  }

  TIGON_INLINE float operator[](int expert) const { return element(row_, 0, expert); }

  // Calls body(expert, logit) in the order of the experts.
  template <class Body>
  TIGON_INLINE void for_each(const Body& body) const {
    TIGON_UNROLL
    for (int i = 0; i < kRegisters; ++i) {
      if (has(i)) body(expert(i), held_[i]);
    }
    for (int i = 0; kRegisters == 0 && has(i); ++i) body(expert(i), (*this)[expert(i)]);
  }

 private:
  static TIGON_INLINE int expert(int i) { return i * Team::size + Team::lane(); }
  TIGON_INLINE bool has(int i) const { return expert(i) < static_cast<int>(row_.cols); }

  Matrix row_;
  float held_[larger(kRegisters, 1)]{};
};

struct RouterSoftmax {
  float max = -INFINITY;
  float sum = 0.0F;

  template <class Team, class Logits>
  static TIGON_INLINE RouterSoftmax of(Team team, const Logits& logits) {
    float max = -INFINITY;
    logits.for_each([&](int, float logit) { max = maximum(max, logit); });
    max = team.max(max);
    typename Team::Sum partial = 0;
    logits.for_each([&](int, float logit) { partial += exponential(logit - max); });
    return {max, team.sum(partial)};
  }

  TIGON_INLINE float probability(float logit) const { return exponential(logit - max) / sum; }
};

// Candidates are ordered by descending logit, and then by ascending index. The key is an integer, whose
// minimum over a warp takes one instruction.
struct Candidate {
  int key;
  int expert;

  // A NaN logit sorts first, which keeps the order total, and adding 0 makes the two zeros tie.
  static TIGON_INLINE Candidate of(int expert, float logit) {
    const int bits = bit_cast<int>(logit <= INFINITY ? logit + 0.0F : INFINITY);
    return {bits < 0 ? bits & INT_MAX : -bits, expert};
  }

  TIGON_INLINE bool precedes(const Candidate& other) const {
    return key < other.key || (key == other.key && expert < other.expert);
  }
};

template <int kRegisters>
struct RouteForwardRow {
  RouteForward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t token) const {
    const int count = static_cast<int>(op.logits.cols);
    const int top_k = static_cast<int>(op.top_k);
    const bool is_valid =
        op.valid == nullptr || (op.valid_is_mask ? op.valid[token] != 0 : token < *op.valid);
    const LaneLogits<Team, kRegisters> logits(op.logits, token);
    const auto softmax = RouterSoftmax::of(team, logits);
    int32_t* experts = op.experts + token * top_k;
    float* weights = op.weights + token * top_k;

    if (is_valid && replays(token)) return replay(team, token, logits, softmax);

    Candidate last{INT_MIN, -1};
    for (int k = 0; k < top_k; ++k) {
      Candidate best{INT_MAX, count};
      logits.for_each([&](int expert, float logit) {
        const auto candidate = Candidate::of(expert, logit);
        if (last.precedes(candidate) && candidate.key < best.key) best = candidate;
      });
      last.key = team.min(best.key);
      last.expert = team.min(best.key == last.key ? best.expert : count);
      if (k % Team::size == team.lane()) experts[k] = is_valid ? last.expert : -1;
    }
    const auto is_chosen = [&](int expert, float logit) {
      return !last.precedes(Candidate::of(expert, logit));
    };
    RouterSoftmax chosen_softmax = softmax;
    if (op.normalize) {
      typename Team::Sum partial = 0;
      logits.for_each([&](int expert, float logit) {
        if (is_chosen(expert, logit)) partial += exponential(logit - softmax.max);
      });
      chosen_softmax.sum = team.sum(partial);
    }
    for (int k = team.lane(); k < top_k; k += Team::size)
      weights[k] = is_valid ? chosen_softmax.probability(logits[experts[k]]) : 0.0F;
    if (!op.load.present()) return;
    logits.for_each([&](int expert, float logit) {
      *op.load.at<float>(token, expert) = is_valid && is_chosen(expert, logit) ? 1.0F : 0.0F;
      *op.load.at<float>(token, count + expert) = is_valid ? softmax.probability(logit) : 0.0F;
    });
  }

  TIGON_INLINE bool replays(int64_t token) const {
    bool all = op.replayed != nullptr;
    for (int64_t pair = token * op.top_k; all && pair < (token + 1) * op.top_k; ++pair)
      all = op.replayed[pair] >= 0 && op.replayed[pair] < op.logits.cols;
    return all;
  }

  template <class Team, class Logits>
  TIGON_INLINE void replay(Team team, int64_t token, const Logits& logits,
                           const RouterSoftmax& softmax) const {
    const int32_t* replayed = op.replayed + token * op.top_k;
    // The replayed experts may now lie so far below the maximum that their probabilities all underflow, so
    // normalised weights come from a softmax over those experts alone.
    RouterSoftmax chosen_softmax = softmax;
    if (op.normalize) {
      chosen_softmax = {};
      for (int k = 0; k < op.top_k; ++k)
        chosen_softmax.max = maximum(chosen_softmax.max, logits[replayed[k]]);
      for (int k = 0; k < op.top_k; ++k)
        chosen_softmax.sum += exponential(logits[replayed[k]] - chosen_softmax.max);
    }
    for (int k = team.lane(); k < op.top_k; k += Team::size) {
      op.experts[token * op.top_k + k] = replayed[k];
      op.weights[token * op.top_k + k] = chosen_softmax.probability(logits[replayed[k]]);
    }
    for (int e = team.lane(); op.load.present() && e < op.logits.cols; e += Team::size) {
      bool is_chosen = false;
      for (int k = 0; k < op.top_k; ++k) is_chosen = is_chosen || replayed[k] == e;
      *op.load.at<float>(token, e) = is_chosen ? 1.0F : 0.0F;
      *op.load.at<float>(token, op.logits.cols + e) = softmax.probability(logits[e]);
    }
  }
};

struct RouteBackwardRow {
  static constexpr int kBatch = 4;  // A lane compares each choice with this many of its experts at a time.
  RouteBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t token) const {
    const int count = static_cast<int>(op.logits.cols);
    const int top_k = static_cast<int>(op.top_k);
    const int32_t* experts = op.experts + token * top_k;
    const float* weights = op.weights + token * top_k;
    const float* grad_weights = op.grad_weights + token * top_k;
    const bool has_balance_loss = op.grad_probabilities != nullptr;
    // Normalised weights are a softmax over the chosen experts alone.
    const bool needs_softmax = has_balance_loss || !op.normalize;
    const LaneLogits<Team, 0> logits(op.logits, token);
    const auto softmax = needs_softmax ? RouterSoftmax::of(team, logits) : RouterSoftmax{};

    float weights_dot = 0.0F;
    for (int k = 0; k < top_k; ++k) weights_dot += weights[k] * grad_weights[k];
    float load_dot = 0.0F;
    if (has_balance_loss) {
      typename Team::Sum partial = 0;
      logits.for_each(
          [&](int e, float logit) { partial += softmax.probability(logit) * op.grad_probabilities[e]; });
      load_dot = team.sum(partial);
    }

    for (int first = team.lane(); first < count; first += kBatch * Team::size) {
      Floats<kBatch> grads{};
      for (int k = 0; k < top_k; ++k) {
        const float grad = weights[k] * (grad_weights[k] - (op.normalize ? weights_dot : 0.0F));
        TIGON_UNROLL
        for (int i = 0; i < kBatch; ++i) grads[i] += experts[k] == first + i * Team::size ? grad : 0.0F;
      }
      TIGON_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int e = first + i * Team::size;
        if (e >= count) break;
        const float p = needs_softmax ? softmax.probability(logits[e]) : 0.0F;
        if (!op.normalize) grads[i] -= p * weights_dot;
        if (has_balance_loss) grads[i] += p * (op.grad_probabilities[e] - load_dot);
        set_element(op.grad_logits, token, e, experts[0] < 0 ? 0.0F : grads[i]);
      }
    }
  }
};

struct RoutingWeightsGradientPair {
  RoutingWeightsGradient op;

  TIGON_INLINE void operator()(int64_t /*row*/, int64_t pair) const {
    const int32_t slot = op.slot_of_pair[pair];
    float sum = slot < op.partials.cols ? 0.0F : NAN;
    for (int64_t row = 0; slot >= 0 && slot < op.partials.cols && row < op.partials.rows; ++row)
      sum += *op.partials.at<float>(row, slot);
    op.gradient[pair] = sum;
  }
};

template <int kRegisters = 0, class Backend>
void run_loops(const RouteForward& op, const Backend& backend) {
  for_each_row(backend, op.logits.rows, op.logits.cols * op.top_k, RouteForwardRow<kRegisters>{op});
}

template <class Backend>
void run_loops(const RouteBackward& op, const Backend& backend) {
  for_each_row(backend, op.logits.rows, op.logits.cols * op.top_k, RouteBackwardRow{op});
}

template <class Backend>
void run_loops(const RoutingWeightsGradient& op, const Backend& backend) {
  for_each_pack<1>(backend, 1, op.pairs, RoutingWeightsGradientPair{op});
}

}  // namespace tigon
