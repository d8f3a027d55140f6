#include "core/launch.cuh"
#include "kernels/rearrange/loops.h"

namespace tigon {

void run(const Rearrange& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
