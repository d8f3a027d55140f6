#include "core/launch.cuh"
#include "kernels/add/loops.h"

namespace tigon {

void run(const Add& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
