#include "core/launch.cuh"
#include "kernels/policy/loops.h"

namespace tigon {

void run(const PolicyLoss& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
