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
    typename Team::Sum share = 0;
    for (int e = team.lane(); e < logits.cols; e += Team::size)
      share += exponential(element(logits, 0, e) - max);
    sum = team.sum(share);
  }

  TIGON_INLINE float probability(int expert) const {
    return exponential(element(logits, 0, expert) - max) / sum;
  }

  // NaN ranks first, which keeps the order total.
  TIGON_INLINE float rank(int expert) const {
    const float logit = element(logits, 0, expert);
    return logit <= INFINITY ? logit : INFINITY;
  }
};

// A place in the order of choice.
struct Candidate {
  float rank;
  int expert;

  TIGON_INLINE bool precedes(const Candidate& other) const {
    return rank > other.rank || (rank == other.rank && expert < other.expert);
  }
};

struct RouteForwardRow {
  RouteForward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t token) const {
    const int count = static_cast<int>(op.logits.cols);
    const bool live = op.live == nullptr || (op.live_by_row ? op.live[token] != 0 : token < *op.live);
    const RouterSoftmax softmax(team, op.logits, token);
    int32_t* experts = op.experts + token * op.top_k;
    float* weights = op.weights + token * op.top_k;

    if (live && replays(token)) return replay(team, token, softmax);

    Candidate last{INFINITY, -1};
    float chosen_sum = 0.0F;
    for (int k = 0; k < op.top_k; ++k) {
      Candidate best{-INFINITY, count};
      for (int e = team.lane(); e < count; e += Team::size) {
        const Candidate candidate{softmax.rank(e), e};
        if (last.precedes(candidate) && candidate.precedes(best)) best = candidate;
      }
      last.rank = team.max(best.rank);
      last.expert = team.min(best.rank == last.rank ? best.expert : count);
      chosen_sum += softmax.probability(last.expert);
      if (k % Team::size == team.lane()) experts[k] = live ? last.expert : -1;
    }
    for (int k = team.lane(); k < op.top_k; k += Team::size) {
      weights[k] = live ? softmax.probability(experts[k]) / (op.normalize ? chosen_sum : 1.0F) : 0.0F;
    }
    for (int e = team.lane(); op.load.present() && e < count; e += Team::size) {
      *op.load.at<float>(token, e) = live && !last.precedes({softmax.rank(e), e}) ? 1.0F : 0.0F;
      *op.load.at<float>(token, count + e) = live ? softmax.probability(e) : 0.0F;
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
    const int32_t* given = op.replayed + token * op.top_k;
    // The chosen may now be so far behind the rest that their probabilities are all zero.
    RouterSoftmax among = softmax;
    if (op.normalize) {
      among.max = -INFINITY;
      among.sum = 0;
      for (int k = 0; k < op.top_k; ++k) among.max = maximum(among.max, element(among.logits, 0, given[k]));
      for (int k = 0; k < op.top_k; ++k)
        among.sum += exponential(element(among.logits, 0, given[k]) - among.max);
    }
    for (int k = team.lane(); k < op.top_k; k += Team::size) {
      op.experts[token * op.top_k + k] = given[k];
      op.weights[token * op.top_k + k] = among.probability(given[k]);
    }
    for (int e = team.lane(); op.load.present() && e < op.logits.cols; e += Team::size) {
      bool is_chosen = false;
      for (int k = 0; k < op.top_k; ++k) is_chosen = is_chosen || given[k] == e;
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
    const bool balanced = op.grad_probabilities != nullptr;

    float along_weights = 0.0F;
    for (int k = 0; k < op.top_k; ++k) along_weights += weights[k] * grad_weights[k];
    typename Team::Sum share = 0;
    for (int e = team.lane(); balanced && e < op.logits.cols; e += Team::size) {
      share += softmax.probability(e) * op.grad_probabilities[e];
    }
    const float along_load = team.sum(share);

    // Normalised weights are a softmax over the chosen experts alone.
    for (int e = team.lane(); e < op.logits.cols; e += Team::size) {
      const float p = softmax.probability(e);
      float grad = op.normalize ? 0.0F : -p * along_weights;
      if (balanced) grad += p * (op.grad_probabilities[e] - along_load);
      for (int k = 0; k < op.top_k; ++k) {
        if (experts[k] == e) grad += weights[k] * (grad_weights[k] - (op.normalize ? along_weights : 0.0F));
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
