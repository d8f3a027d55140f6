#include "core/threads.h"
#include "kernels/softmax/rows.h"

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

}  // namespace tigon
