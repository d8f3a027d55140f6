#include "core/threads.h"
#include "kernels/dropout/loops.h"

namespace tigon {

void run(const Dropout& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
