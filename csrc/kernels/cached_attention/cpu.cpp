#include "core/threads.h"
#include "kernels/cached_attention/loops.h"

namespace tigon {

void run(const CachedAttention& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
