#include "core/threads.h"
#include "kernels/sample/rows.h"

namespace tigon {

void run(const Sample& op, const Cpu& cpu) {
  with_access({op.logits}, [&]<class A>(A) {
    parallel(cpu, op.logits.rows, op.logits.cols, [&](int64_t row) { sample_row<A, SoloTeam>(op, row); });
  });
}

}  // namespace tigon
