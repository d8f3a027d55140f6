#include "core/launch.cuh"
#include "kernels/sample/rows.h"

namespace tigon {
namespace {

constexpr int kThreads = 1024;

template <class A>
__global__ void __launch_bounds__(kThreads) sample_tokens(const __grid_constant__ Sample op) {
  sample_row<A, BlockTeam<kThreads>>(op, blockIdx.x);
}

}  // namespace

void run(const Sample& op, const Gpu& gpu) {
  with_access({op.logits}, [&]<class A>(A) {
    launch(gpu, sample_tokens<A>, {dim3(op.logits.rows), kThreads}, op);
  });
}

}  // namespace tigon
