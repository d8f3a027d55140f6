#include "core/threads.h"
#include "kernels/gate/loops.h"

namespace tigon {

void run(const GateForward& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const GateBackward& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
