#include "core/launch.cuh"
#include "kernels/address/loops.h"

namespace tigon {

void run(const Address& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const Seat& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
