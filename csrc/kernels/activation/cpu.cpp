#include "core/threads.h"
#include "kernels/activation/loops.h"

namespace tigon {

void run(const ActivationForward& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const ActivationBackward& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
