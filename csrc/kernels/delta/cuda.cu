#include "core/launch.cuh"
#include "kernels/delta/loops.h"

namespace tigon {

void run(const CutChunks& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaMix& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaMixBackward& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaGates& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaGatesBackward& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const GatedNorm& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const GatedNormBackward& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaRule& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaRuleBackward& op, const Gpu& gpu) { delta::run_loops(op, gpu); }
void run(const DeltaStep& op, const Gpu& gpu) { delta::run_loops(op, gpu); }

}  // namespace tigon
