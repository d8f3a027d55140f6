#include "core/launch.cuh"
#include "kernels/dispatch_layout/loops.h"

namespace tigon {

void run(const BucketTokens& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const AssignSendSlots& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
