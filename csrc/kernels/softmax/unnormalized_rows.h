#pragma once

#include "core/access.h"
#include "kernels/softmax/unnormalized.h"

namespace tigon {

TIGON_INLINE bool is_in_vocabulary(int32_t target, int64_t vocabulary) {
  return target >= 0 && target < vocabulary;
}

TIGON_INLINE float shift_for(float row_max) {
  return std::fabs(row_max - kDefaultShift) <= kShiftTolerance ? kDefaultShift : row_max;
}

// A row's statistics, merged over its tiles.
struct ExpRowStats {
  float others;
  float others_max;
  float earlier_tiles_max;  // of the tiles before the target's
  float target_logit;       // or -infinity if there is no target

  template <class Team>
  static TIGON_INLINE ExpRowStats of(const Exponentials& in, Team team, int64_t row) {
    const int32_t target = in.targets[row];
    typename Team::Sum sum = 0;
    float max = -INFINITY;
    float earlier_max = -INFINITY;
    for (int64_t tile = team.lane(); tile < in.tiles(); tile += Team::size) {
      const ExpTileStats stats = in.stats[tile * in.values.rows + row];
      sum += stats.sum;
      max = maximum(max, stats.max);
      earlier_max = tile < target / kExpTileCols ? max : earlier_max;
    }
    return {team.sum(sum), team.max(max), team.max(earlier_max),
            is_in_vocabulary(target, in.values.cols) ? in.target_logits[row] : -INFINITY};
  }

  TIGON_INLINE float max() const { return maximum(others_max, target_logit); }
};

struct CheckShiftRow {
  CheckShifts op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t row) const {
    const float shift = shift_for(ExpRowStats::of(op.exponentials, team, row).max());
    if (team.lane() != 0) return;
    op.exponentials.shifts[row] = shift;
    if (shift != kDefaultShift) *op.repeats = 1;
  }
};

struct NormalizeRow {
  NormalizeRows op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t row) const {
    const Exponentials& in = op.exponentials;
    const int32_t target = in.targets[row];
    const bool has_target = is_in_vocabulary(target, in.values.cols);
    const ExpRowStats stats = ExpRowStats::of(in, team, row);
    const float shift = in.shifts[row];
    const float total = stats.others + exponential(stats.target_logit - shift);
    const float given_weight = op.weights != nullptr ? op.weights[row] : 1.0F;
    const float weight = target < 0 ? 0.0F : given_weight;
    const float factor = weight / total;
    const bool correct = has_target && is_first_largest(team, row, stats);
    for (int64_t col = team.lane() * AlignedAccess::width; col < op.scaled_hidden.cols;
         col += Team::size * AlignedAccess::width) {
      auto values = AlignedAccess::load(op.hidden, row, col);
      TIGON_UNROLL
      for (int i = 0; i < AlignedAccess::width; ++i) values[i] *= factor;
      AlignedAccess::store(op.scaled_hidden, row, col, values);
    }
    if (team.lane() != 0) return;
    // Dividing by the largest term keeps the logarithm small, and so a small loss precise.
    const float loss = logf(total / exponential(stats.max() - shift)) + (stats.max() - stats.target_logit);
    const float invalid_loss = target < 0 ? 0.0F : NAN;
    op.results[2 * row] = has_target ? weight * loss : invalid_loss;
    op.results[2 * row + 1] = correct ? 1.0F : 0.0F;
    op.factors[row] = factor;
    op.target_grads[row] = -factor * stats.others;
  }

 private:
  template <class Team>
  TIGON_INLINE bool is_first_largest(Team team, int64_t row, const ExpRowStats& stats) const {
    if (stats.target_logit != stats.others_max) return stats.target_logit > stats.others_max;
    // In a tie, only the stored exponentials tell what precedes the target within its tile.
    const Exponentials& in = op.exponentials;
    const int32_t target = in.targets[row];
    float earlier = 0.0F;
    for (int col = target / kExpTileCols * kExpTileCols + team.lane(); col < target; col += Team::size)
      earlier = maximum(earlier, element(in.values, row, col));
    return team.max(earlier) < round_to(in.values.dtype, exponential(stats.target_logit - in.shifts[row])) &&
           stats.earlier_tiles_max < stats.target_logit;
  }
};

struct FinishHiddenGradientPack {
  FinishHiddenGradient op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const int32_t target = op.targets[row];
    const auto weight =
        AlignedAccess::load(op.weight, is_in_vocabulary(target, op.weight.rows) ? target : 0, col);
    const float factor = op.factors[row];
    auto grad = AlignedAccess::load(op.unnormalized, row, col);
    TIGON_UNROLL
    for (int i = 0; i < AlignedAccess::width; ++i)
      grad[i] = factor * grad[i] + op.target_grads[row] * weight[i];
    AlignedAccess::store(op.grad, row, col, grad);
  }
};

template <class Backend>
void run_loops(const NormalizeRows& op, const Backend& backend) {
  for_each_row(backend, op.hidden.rows, op.hidden.cols, NormalizeRow{op});
}

template <class Backend>
void run_loops(const FinishHiddenGradient& op, const Backend& backend) {
  for_each_pack<AlignedAccess::width>(backend, op.grad.rows, op.grad.cols, FinishHiddenGradientPack{op});
}

}  // namespace tigon
