// One block a row. A 151,936-wide bf16 row is 297 KiB: most waits in shared memory between the two passes,
// and the rest of all resident rows together fits in L2.
#include "core/launch.cuh"
#include "kernels/softmax/rows.h"

namespace tigon {
namespace {

constexpr int kThreads = 1024;

template <class A, bool kSmooths>
__global__ void __launch_bounds__(kThreads) cross_entropy(CrossEntropy op, int cached) {
  extern __shared__ __align__(16) char cache[];
  cross_entropy_row<A, kSmooths>(op, BlockTeam<kThreads>{}, blockIdx.x,
                                 Matrix{cache, op.logits.dtype, 1, cached, 0});
}

template <class A>
__global__ void __launch_bounds__(kThreads) summarize(SummarizeForward op) {
  summarize_row<A>(op, BlockTeam<kThreads>{}, blockIdx.x);
}

}  // namespace

void run(const CrossEntropy& op, const Gpu& gpu) {
  constexpr int64_t kStep = kThreads * kLogitPack;
  constexpr int64_t kStaticBytes = 1024;
  const int64_t bytes = size_of(op.logits.dtype);
  const int64_t room = (gpu.shared_bytes - kStaticBytes) / bytes / kStep * kStep;
  const int cached = op.differentiate ? static_cast<int>(smaller(room, op.logits.cols)) : 0;
  auto kernel = cross_entropy<AlignedAccess, true>;
  if (op.logits.dtype == DType::bf16) {
    kernel = op.smoothing != 0.0F ? cross_entropy<TunedAccess, true> : cross_entropy<TunedAccess, false>;
  }
  launch(gpu, kernel, {dim3(op.logits.rows), kThreads, round_up(cached, kLogitPack) * bytes}, op, cached);
}

void run(const SummarizeForward& op, const Gpu& gpu) {
  const Matrix& logits = op.shard.logits;
  launch(gpu, logits.dtype == DType::bf16 ? summarize<TunedAccess> : summarize<AlignedAccess>,
         {dim3(logits.rows), kThreads}, op);
}

void run(const SummarizeBackward& op, const Gpu& gpu) {
  const Matrix& logits = op.shard.logits;
  for_each_pack<kLogitPack>(gpu, logits.rows, round_up(logits.cols, kLogitPack),
                            SummarizeBackwardPack<AlignedAccess>{op});
}

}  // namespace tigon
