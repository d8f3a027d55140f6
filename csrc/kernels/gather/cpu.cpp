#include "core/threads.h"
#include "kernels/gather/loops.h"

namespace tigon {

void run(const GatherRows& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const ScatterRows& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
