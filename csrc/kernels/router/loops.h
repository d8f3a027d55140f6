#pragma once

#include "core/access.h"
#include "kernels/router/router.h"

namespace tigon {

struct RouterSoftmax {
  Matrix logits;
  float max = -INFINITY;
  float sum = 0.0F;

  template <class Team>
  TIGON_INLINE RouterSoftmax(Team team, const Matrix& all, int64_t token)
      : logits(all.block(token, 0, 1, all.cols)) {
    for (int e = team.lane(); e < logits.cols; e += Team::size) max = maximum(max, element(logits, 0, e));
    max = team.max(max);
    typename Team::Sum partial = 0;
    for (int e = team.lane(); e < logits.cols; e += Team::size)
      partial += exponential(element(logits, 0, e) - max);
    sum = team.sum(partial);
  }

  TIGON_INLINE float probability(int expert) const {
    return exponential(element(logits, 0, expert) - max) / sum;
  }

  // A NaN logit sorts first, which keeps the order total.
  TIGON_INLINE float sort_key(int expert) const {
    const float logit = element(logits, 0, expert);
    return logit <= INFINITY ? logit : INFINITY;
  }
};

// An expert and its sort key. Candidates are ordered by descending key, and then by ascending index.
struct Candidate {
  float sort_key;
  int expert;

  TIGON_INLINE bool precedes(const Candidate& other) const {
    return sort_key > other.sort_key || (sort_key == other.sort_key && expert < other.expert);
  }
};

struct RouteForwardRow {
  RouteForward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t token) const {
    const int count = static_cast<int>(op.logits.cols);
    const bool is_valid =
        op.valid == nullptr || (op.valid_is_mask ? op.valid[token] != 0 : token < *op.valid);
    const RouterSoftmax softmax(team, op.logits, token);
    int32_t* experts = op.experts + token * op.top_k;
    float* weights = op.weights + token * op.top_k;

    if (is_valid && replays(token)) return replay(team, token, softmax);

    Candidate last{INFINITY, -1};
    float chosen_sum = 0.0F;
    for (int k = 0; k < op.top_k; ++k) {
      Candidate best{-INFINITY, count};
      for (int e = team.lane(); e < count; e += Team::size) {
        const Candidate candidate{softmax.sort_key(e), e};
        if (last.precedes(candidate) && candidate.precedes(best)) best = candidate;
      }
      last.sort_key = team.max(best.sort_key);
      last.expert = team.min(best.sort_key == last.sort_key ? best.expert : count);
      chosen_sum += softmax.probability(last.expert);
      if (k % Team::size == team.lane()) experts[k] = is_valid ? last.expert : -1;
    }
    for (int k = team.lane(); k < op.top_k; k += Team::size) {
      weights[k] = is_valid ? softmax.probability(experts[k]) / (op.normalize ? chosen_sum : 1.0F) : 0.0F;
    }
    for (int e = team.lane(); op.load.present() && e < count; e += Team::size) {
      *op.load.at<float>(token, e) = is_valid && !last.precedes({softmax.sort_key(e), e}) ? 1.0F : 0.0F;
      *op.load.at<float>(token, count + e) = is_valid ? softmax.probability(e) : 0.0F;
    }
  }

  TIGON_INLINE bool replays(int64_t token) const {
    bool all = op.replayed != nullptr;
    for (int64_t pair = token * op.top_k; all && pair < (token + 1) * op.top_k; ++pair)
      all = op.replayed[pair] >= 0 && op.replayed[pair] < op.logits.cols;
    return all;
  }

  template <class Team>
  TIGON_INLINE void replay(Team team, int64_t token, const RouterSoftmax& softmax) const {
    const int32_t* replayed = op.replayed + token * op.top_k;
    // The replayed experts may now lie so far below the maximum that their probabilities all underflow, so
    // normalised weights come from a softmax over those experts alone.
    RouterSoftmax chosen_softmax = softmax;
    if (op.normalize) {
      chosen_softmax.max = -INFINITY;
      chosen_softmax.sum = 0;
      for (int k = 0; k < op.top_k; ++k)
        chosen_softmax.max = maximum(chosen_softmax.max, element(chosen_softmax.logits, 0, replayed[k]));
      for (int k = 0; k < op.top_k; ++k)
        chosen_softmax.sum +=
            exponential(element(chosen_softmax.logits, 0, replayed[k]) - chosen_softmax.max);
    }
    for (int k = team.lane(); k < op.top_k; k += Team::size) {
      op.experts[token * op.top_k + k] = replayed[k];
      op.weights[token * op.top_k + k] = chosen_softmax.probability(replayed[k]);
    }
    for (int e = team.lane(); op.load.present() && e < op.logits.cols; e += Team::size) {
      bool is_chosen = false;
      for (int k = 0; k < op.top_k; ++k) is_chosen = is_chosen || replayed[k] == e;
      *op.load.at<float>(token, e) = is_chosen ? 1.0F : 0.0F;
      *op.load.at<float>(token, op.logits.cols + e) = softmax.probability(e);
    }
  }
};

struct RouteBackwardRow {
  RouteBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t token) const {
    const RouterSoftmax softmax(team, op.logits, token);
    const int32_t* experts = op.experts + token * op.top_k;
    const float* weights = op.weights + token * op.top_k;
    const float* grad_weights = op.grad_weights + token * op.top_k;
    const bool has_balance_loss = op.grad_probabilities != nullptr;

    float weights_dot = 0.0F;
    for (int k = 0; k < op.top_k; ++k) weights_dot += weights[k] * grad_weights[k];
    typename Team::Sum partial = 0;
    for (int e = team.lane(); has_balance_loss && e < op.logits.cols; e += Team::size) {
      partial += softmax.probability(e) * op.grad_probabilities[e];
    }
    const float load_dot = team.sum(partial);

    // Normalised weights are a softmax over the chosen experts alone.
    for (int e = team.lane(); e < op.logits.cols; e += Team::size) {
      const float p = softmax.probability(e);
      float grad = op.normalize ? 0.0F : -p * weights_dot;
      if (has_balance_loss) grad += p * (op.grad_probabilities[e] - load_dot);
      for (int k = 0; k < op.top_k; ++k) {
        if (experts[k] == e) grad += weights[k] * (grad_weights[k] - (op.normalize ? weights_dot : 0.0F));
      }
      set_element(op.grad_logits, token, e, experts[0] < 0 ? 0.0F : grad);
    }
  }
};

template <class Backend>
void run_loops(const RouteForward& op, const Backend& backend) {
  for_each_row(backend, op.logits.rows, op.logits.cols * op.top_k, RouteForwardRow{op});
}

template <class Backend>
void run_loops(const RouteBackward& op, const Backend& backend) {
  for_each_row(backend, op.logits.rows, op.logits.cols * op.top_k, RouteBackwardRow{op});
}

}  // namespace tigon
