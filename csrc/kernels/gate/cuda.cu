#include "core/launch.cuh"
#include "kernels/gate/loops.h"

namespace tigon {

void run(const GateForward& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const GateBackward& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
