#include "core/threads.h"
#include "kernels/partial_rotary/loops.h"

namespace tigon {

void run(const PartialRotateForward& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const PartialRotateBackward& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
