#include "core/threads.h"
#include "kernels/policy/loops.h"

namespace tigon {

void run(const PolicyLoss& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
