#include "core/threads.h"
#include "kernels/pixels/loops.h"

namespace tigon {

void run(const NormalizePixels& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
