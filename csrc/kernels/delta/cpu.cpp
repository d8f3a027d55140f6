#include "core/threads.h"
#include "kernels/delta/loops.h"

namespace tigon {

void run(const BuildChunkTable& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const DeltaConv& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const DeltaConvBackward& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const DeltaGates& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const DeltaGatesBackward& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const GatedNorm& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const GatedNormBackward& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const DeltaRule& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const DeltaRuleBackward& op, const Cpu& cpu) { delta::run_loops(op, cpu); }
void run(const DeltaStep& op, const Cpu& cpu) { delta::run_loops(op, cpu); }

}  // namespace tigon
