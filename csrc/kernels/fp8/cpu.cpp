#include "core/threads.h"
#include "kernels/fp8/loops.h"

namespace tigon {

void run(const RowAmax& op, const Cpu& cpu) {
  with_access({op.values},
              [&]<class A>(A) { for_each_row(cpu, op.values.rows, op.values.cols, RowAmaxBody<A>{op}); });
}
void run(const PrescaledAmax& op, const Cpu& /*cpu*/) { *op.amax = find_prescaled_amax(op, SoloTeam{}); }
void run(const CastToFp8& op, const Cpu& cpu) {
  with_fragment_body(op, [&](const auto& body) {
    for_each_pack<kFp8FragmentCols>(cpu, ceil_div(body.padded_rows(), kFp8TileRows), op.values.cols, body);
  });
}
void run(const CastTranspose& op, const Cpu& cpu) {
  run(op.amax_pass(), cpu);
  run(op.cast_pass(), cpu);
}
void run(const TransposeFp8& op, const Cpu& cpu) {
  with_fragment_body(op, [&](const auto& body) {
    for_each_pack<kFp8FragmentCols>(cpu, ceil_div(body.padded_rows(), kFp8TileRows), op.cols, body);
  });
}
void run(const GemmScales& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const CastFromFp8& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
