#include "core/launch.cuh"
#include "kernels/partial_rotary/loops.h"

namespace tigon {

void run(const PartialRotateForward& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const PartialRotateBackward& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
