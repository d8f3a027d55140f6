#include "core/launch.cuh"
#include "kernels/activation/loops.h"

namespace tigon {

void run(const ActivationForward& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const ActivationBackward& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
