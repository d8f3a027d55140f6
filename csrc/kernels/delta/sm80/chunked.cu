// The chunked delta rule for every GPU from sm_80 on.
#include "kernels/delta/simt.cuh"

namespace tigon::delta {

void run_sm80(const ChunkedDeltaRule& op, const Gpu& gpu) { run_on<Sm80>(gpu, op); }
void run_sm80(const ChunkedDeltaRuleBackward& op, const Gpu& gpu) { run_on<Sm80>(gpu, op); }

}  // namespace tigon::delta
