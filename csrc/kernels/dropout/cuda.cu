#include "core/launch.cuh"
#include "kernels/dropout/loops.h"

namespace tigon {

void run(const Dropout& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
