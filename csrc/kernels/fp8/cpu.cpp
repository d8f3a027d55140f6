#include "core/threads.h"
#include "kernels/fp8/loops.h"

namespace tigon {

void run(const RowPeaks& op, const Cpu& cpu) {
  with_access({op.values},
              [&]<class A>(A) { for_each_row(cpu, op.values.rows, op.values.cols, RowPeaksRow<A>{op}); });
}
void run(const FoldedPeak& op, const Cpu& /*cpu*/) { *op.peak = find_folded_peak(op, SoloTeam{}); }
void run(const ToFp8& op, const Cpu& cpu) {
  with_patch(op, [&](const auto& body) {
    for_each_pack<kPatchCols>(cpu, ceil_div(op.count, kSlabRows), op.values.cols, body);
  });
}
void run(const ToBothLayouts& op, const Cpu& cpu) {
  run(op.first(), cpu);
  run(op.second(), cpu);
}
void run(const RowsToSlabs& op, const Cpu& cpu) {
  with_patch(op, [&](const auto& body) {
    for_each_pack<kPatchCols>(cpu, ceil_div(op.count, kSlabRows), op.cols, body);
  });
}
void run(const FromFp8& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
