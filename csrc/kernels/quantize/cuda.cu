#include "core/launch.cuh"
#include "kernels/quantize/loops.h"

namespace tigon {

void run(const Quantize& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const Dequantize& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
