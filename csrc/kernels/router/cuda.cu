#include "core/launch.cuh"
#include "kernels/router/loops.h"

namespace tigon {

void run(const RouteForward& op, const Gpu& gpu) {
  if (op.logits.cols <= 4 * kWarpSize) return run_loops<4>(op, gpu);
  if (op.logits.cols <= 8 * kWarpSize) return run_loops<8>(op, gpu);
  run_loops(op, gpu);
}

void run(const RouteBackward& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const RoutingWeightsGradient& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
