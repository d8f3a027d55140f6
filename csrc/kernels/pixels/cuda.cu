#include "core/launch.cuh"
#include "kernels/pixels/loops.h"

namespace tigon {

void run(const NormalizePixels& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
