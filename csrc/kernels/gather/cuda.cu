#include "core/launch.cuh"
#include "kernels/gather/loops.h"

namespace tigon {

void run(const GatherRows& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const ScatterRows& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
