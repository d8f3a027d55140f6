#include "core/threads.h"
#include "kernels/quantize/loops.h"

namespace tigon {

void run(const Quantize& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const Dequantize& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
