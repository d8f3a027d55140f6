#include "core/launch.cuh"
#include "kernels/router/loops.h"

namespace tigon {

void run(const RouteForward& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const RouteBackward& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
