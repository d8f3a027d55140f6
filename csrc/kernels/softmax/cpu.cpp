#include "core/threads.h"
#include "kernels/softmax/rows.h"
#include "kernels/softmax/unnormalized_rows.h"

namespace tigon {

void run(const CrossEntropy& op, const Cpu& cpu) {
  for_each_row(cpu, op.logits.rows, op.logits.cols, [&](SoloTeam team, int64_t row) {
    cross_entropy_row<AlignedAccess, true>(op, team, row, NoCache{});
  });
}

void run(const SoftmaxStatsForward& op, const Cpu& cpu) {
  for_each_row(cpu, op.shard.logits.rows, op.shard.logits.cols,
               [&](SoloTeam team, int64_t row) { softmax_stats_row<AlignedAccess>(op, team, row); });
}

void run(const SoftmaxStatsBackward& op, const Cpu& cpu) {
  for_each_pack<kLogitPack>(cpu, op.shard.logits.rows, op.shard.logits.cols,
                            SoftmaxStatsBackwardPack<AlignedAccess>{op});
}

void run(const Exponentiate& op, const Cpu& cpu) {
  const Exponentials& out = op.exponentials;
  const Matrix& values = out.values;
  for_each_row(cpu, values.rows, values.cols, [&](SoloTeam /*team*/, int64_t row) {
    float max = -INFINITY;
    for (int64_t col = 0; col < values.cols; ++col) max = maximum(max, element(values, row, col));
    const float shift = out.shifts[row] = shift_for(max);
    if (const int32_t target = out.targets[row]; is_in_vocabulary(target, values.cols)) {
      out.target_logits[row] = element(values, row, target);
      set_element(values, row, target, -INFINITY);
    }
    for (int64_t tile = 0; tile < out.tiles(); ++tile) {
      ExpTileStats stats{0.0F, -INFINITY};
      for (int64_t col = tile * kExpTileCols; col < smaller((tile + 1) * kExpTileCols, values.cols); ++col) {
        const float logit = element(values, row, col);
        const float value = exponential(logit - shift);
        stats = {stats.sum + value, maximum(stats.max, logit)};
        set_element(values, row, col, value);
      }
      out.stats[tile * values.rows + row] = stats;
    }
  });
}

void run(const NormalizeRows& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const FinishHiddenGradient& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
