#pragma once

#include <cfloat>

#include "core/access.h"
#include "kernels/softmax/softmax.h"

namespace tigon {

// Padding logits take this finite value, so that their differences and products stay free of NaN.
constexpr float kMaskedLogit = -FLT_MAX;
constexpr int kLogitPack = 8;
constexpr int kPacksInFlight = 4;
using LogitPack = Floats<kLogitPack>;

// Calls visit(col, pack) for this lane's packs in columns [begin, end) of a row, loading several ahead.
template <class A, class Team, class Visit>
TIGON_INLINE void for_each_logit_pack(Team team, const Matrix& row, int begin, int end, const Visit& visit) {
  constexpr int kStep = Team::size * kLogitPack;
  for (int first = begin + team.lane() * kLogitPack; first < end; first += kPacksInFlight * kStep) {
    LogitPack packs[kPacksInFlight];
    TIGON_UNROLL
    for (int p = 0; p < kPacksInFlight; ++p)
      packs[p] = A::load(row, 0, first + p * kStep < end ? first + p * kStep : first);
    TIGON_UNROLL
    for (int p = 0; p < kPacksInFlight; ++p) {
      const int col = first + p * kStep;
      if (col >= end) break;
      if (col + kLogitPack > end) {
        TIGON_UNROLL
        for (int i = 0; i < kLogitPack; ++i) packs[p][i] = col + i < end ? packs[p][i] : kMaskedLogit;
      }
      visit(col, packs[p]);
    }
  }
}

TIGON_INLINE float largest(const LogitPack& pack) {
  float result = pack[0];
  TIGON_UNROLL
  for (int i = 1; i < kLogitPack; ++i) result = maximum(result, pack[i]);
  return result;
}

// A cache holds a row's first columns in fast memory: a whole number of team-wide steps, or the entire row.
// This one holds none.
struct NoCache {
  Matrix columns;
  TIGON_INLINE void await() const {}
  // Tells the cache that this lane has finished with a pack.
  TIGON_INLINE void release(int /*col*/) const {}
};

template <class A, bool kSmooths, class Team, class Cache>
TIGON_INLINE void cross_entropy_row(const CrossEntropy& op, Team team, int64_t index, const Cache& cache) {
  const int count = static_cast<int>(op.logits.cols);
  const int cached = static_cast<int>(cache.columns.cols);
  const Matrix row = op.logits.block(index, 0, 1, count);
  const int target = op.targets[index];
  const float target_logit = target >= 0 && target < count ? element(row, 0, target) : NAN;

  float max = kMaskedLogit;
  float max_before_target = kMaskedLogit;
  typename Team::Sum sum = 0;
  typename Team::Sum logit_sum = 0;
  const auto update_stats = [&](int col, const LogitPack& z) {
    const float pack_max = largest(z);
    if (col + kLogitPack <= target) {
      max_before_target = maximum(max_before_target, pack_max);
    } else if (col < target) {
      TIGON_UNROLL
      for (int i = 0; i < kLogitPack; ++i)
        max_before_target = maximum(max_before_target, col + i < target ? z[i] : kMaskedLogit);
    }
    if (pack_max > max) {
      sum *= exponential(max - pack_max);
      max = pack_max;
    }
    TIGON_UNROLL
    for (int i = 0; i < kLogitPack; ++i) {
      sum += exponential(z[i] - max);
      if constexpr (kSmooths) logit_sum += col + i < count ? z[i] : 0.0F;
    }
  };
  for_each_logit_pack<A>(team, row, cached, count, update_stats);
  cache.await();
  for_each_logit_pack<A>(team, cache.columns, 0, cached, update_stats);
  const float row_max = team.max(max);
  const float row_sum = team.sum(sum * exponential(max - row_max));
  const bool correct = team.max(max_before_target) < target_logit && target_logit == row_max;
  const float mean_logit = kSmooths ? team.sum(logit_sum) / static_cast<float>(count) : 0.0F;
  const float given_weight = op.weights != nullptr ? op.weights[index] : 1.0F;
  const float weight = target < 0 ? 0.0F : given_weight;
  if (team.lane() == 0) {
    const float gap =
        (1.0F - op.smoothing) * (row_max - target_logit) + op.smoothing * (row_max - mean_logit);
    op.results[2 * index] = target < 0 ? 0.0F : weight * (logf(row_sum) + gap);
    op.results[2 * index + 1] = correct ? 1.0F : 0.0F;
  }
  if (!op.differentiate) return;

  const float scale = weight / row_sum;
  const float smoothing_term = weight * op.smoothing / static_cast<float>(count);
  const auto differentiate = [&](int col, LogitPack z) {
    TIGON_UNROLL
    for (int i = 0; i < kLogitPack; ++i) z[i] = scale * exponential(z[i] - row_max) - smoothing_term;
    if (target >= col && target < col + kLogitPack) {
      TIGON_UNROLL
      for (int i = 0; i < kLogitPack; ++i) z[i] -= col + i == target ? weight * (1.0F - op.smoothing) : 0.0F;
    }
    A::store(row, 0, col, z);
  };
  for_each_logit_pack<A>(team, row, cached, count, differentiate);
  for_each_logit_pack<A>(team, cache.columns, 0, cached, [&](int col, const LogitPack& z) {
    differentiate(col, z);
    cache.release(col);
  });
}

template <class A, class Team>
TIGON_INLINE void softmax_stats_row(const SoftmaxStatsForward& op, Team team, int64_t index) {
  const Matrix row = op.shard.logits.block(index, 0, 1, op.shard.logits.cols);
  const float inverse_temperature = 1.0F / op.shard.temperature;
  float max = kMaskedLogit;
  typename Team::Sum sum = 0;
  typename Team::Sum weighted = 0;
  for_each_logit_pack<A>(team, row, 0, static_cast<int>(row.cols), [&](int /*col*/, const LogitPack& z) {
    if (const float pack_max = largest(z); pack_max > max) {
      const float rescale = exponential((max - pack_max) * inverse_temperature);
      sum *= rescale;
      weighted *= rescale;
      max = pack_max;
    }
    TIGON_UNROLL
    for (int i = 0; i < kLogitPack; ++i) {
      const float unnormalized = exponential((z[i] - max) * inverse_temperature);
      sum += unnormalized;
      weighted += unnormalized * z[i];
    }
  });
  const float row_max = team.max(max);
  const float rescale = exponential((max - row_max) * inverse_temperature);
  const float row_sum = team.sum(sum * rescale);
  const float row_weighted = team.sum(weighted * rescale);
  if (team.lane() != 0) return;
  const int64_t target = op.shard.targets[index] - op.shard.first_token;
  op.stats[index] = {
      .lse = row_max * inverse_temperature + logf(row_sum),
      .target = target >= 0 && target < row.cols ? element(row, 0, target) * inverse_temperature : 0.0F,
      .expected = row_weighted / row_sum * inverse_temperature};
}

template <class A>
struct SoftmaxStatsBackwardPack {
  SoftmaxStatsBackward op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const float inverse_temperature = 1.0F / op.shard.temperature;
    const int64_t target = op.shard.targets[row] - op.shard.first_token;
    const SoftmaxStats stats = op.stats[row];
    const SoftmaxStats grad = op.grad_stats[row];
    LogitPack pack = A::load(op.shard.logits, row, col);
    TIGON_UNROLL
    for (int i = 0; i < kLogitPack; ++i) {
      const float z = pack[i] * inverse_temperature;
      const float through_p =
          exponential(z - stats.lse) * (grad.lse + grad.expected * (1.0F + z - stats.expected));
      pack[i] = inverse_temperature * (through_p + (col + i == target ? grad.target : 0.0F));
    }
    A::store(op.shard.logits, row, col, pack);
  }
};

}  // namespace tigon
