#include "core/threads.h"
#include "kernels/dispatch_layout/loops.h"

namespace tigon {

void run(const BucketTokens& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const AssignSendSlots& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
