#include "core/threads.h"
#include "kernels/address/loops.h"

namespace tigon {

void run(const Address& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const Seat& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
