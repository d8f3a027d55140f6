#include "core/threads.h"
#include "kernels/rearrange/loops.h"

namespace tigon {

void run(const Rearrange& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
