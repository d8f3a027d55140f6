#include "core/kernel_table.h"
#include "core/launch.cuh"
#include "kernels/delta/chunked.h"
#include "kernels/delta/loops.h"

namespace tigon {
namespace {

template <class Op>
void run_chunked(const Op& op, const Gpu& gpu) {
  runs_sm90(Operator::delta_rule, gpu) ? delta::run_sm90(op, gpu) : delta::run_sm80(op, gpu);
}

}  // namespace

void run(const ChunkedDeltaRule& op, const Gpu& gpu) { run_chunked(op, gpu); }
void run(const ChunkedDeltaRuleBackward& op, const Gpu& gpu) { run_chunked(op, gpu); }
void run(const BuildChunkTable& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaConv& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaConvBackward& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaGates& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaGatesBackward& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const GatedNorm& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const GatedNormBackward& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaRule& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaRuleBackward& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaStep& op, const Gpu& gpu) { delta::run_loops(op, gpu); }

}  // namespace tigon
