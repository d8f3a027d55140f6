#include "core/threads.h"
#include "kernels/add/loops.h"

namespace tigon {

void run(const Add& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
