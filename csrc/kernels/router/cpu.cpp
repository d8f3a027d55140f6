#include "core/threads.h"
#include "kernels/router/loops.h"

namespace tigon {

void run(const RouteForward& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const RouteBackward& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const RoutingWeightsGradient& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
