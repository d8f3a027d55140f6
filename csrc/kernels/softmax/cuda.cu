// One block handles each row. A bf16 row of 151,936 logits is 297 KiB. Most of it stays in shared memory
// between the two passes, and the remainders of all resident rows together fit in L2.
#include <cuda_pipeline.h>

#include "core/launch.cuh"
#include "kernels/softmax/rows.h"
#include "kernels/softmax/unnormalized_rows.h"

namespace tigon {
namespace {

constexpr int kThreads = 1024;

// Each thread copies the packs that it will read itself, so no barrier is needed.
struct SharedCache {
  Matrix columns;
  Matrix next_row;

  __device__ void await() const { __pipeline_wait_prior(0); }

  __device__ void release(int col) const {
    if (!next_row.present()) return;
    const int bytes = static_cast<int>(size_of(columns.dtype));
    char* to = static_cast<char*>(columns.data) + col * bytes;
    const char* from = static_cast<const char*>(next_row.data) + col * bytes;
    __pipeline_memcpy_async(to, from, 16);
    if (bytes == 4) __pipeline_memcpy_async(to + 16, from + 16, 16);
  }
};

// Blocks are persistent, so that the next row is loaded while this row's gradient is stored.
template <class A, bool kSmooths>
__global__ void __launch_bounds__(kThreads) cross_entropy(CrossEntropy op, int cached) {
  extern __shared__ __align__(16) char memory[];
  const auto cache_for = [&](int64_t next) {
    const DType dtype = std::is_same_v<A, TunedAccess> ? DType::bf16 : op.logits.dtype;
    return SharedCache{{memory, dtype, 1, cached, 0},
                       next < op.logits.rows ? op.logits.block(next, 0, 1, cached) : Matrix{}};
  };
  for (int col = threadIdx.x * kLogitPack; col < cached; col += kThreads * kLogitPack)
    cache_for(blockIdx.x).release(col);
  for (int64_t row = blockIdx.x; row < op.logits.rows; row += gridDim.x) {
    __pipeline_commit();
    cross_entropy_row<A, kSmooths>(op, BlockTeam<kThreads>{}, row, cache_for(row + gridDim.x));
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads) softmax_stats(SoftmaxStatsForward op) {
  softmax_stats_row<A>(op, BlockTeam<kThreads>{}, blockIdx.x);
}

}  // namespace

void run(const CrossEntropy& op, const Gpu& gpu) {
  constexpr int64_t kStep = kThreads * kLogitPack;
  constexpr int64_t kStaticBytes = 1024;
  const int64_t bytes = size_of(op.logits.dtype);
  const int64_t capacity = (gpu.capabilities.shared_bytes - kStaticBytes) / bytes / kStep * kStep;
  const int cached = op.differentiate ? static_cast<int>(smaller(capacity, op.logits.cols)) : 0;
  auto kernel = cross_entropy<AlignedAccess, true>;
  if (op.logits.dtype == DType::bf16) {
    kernel = op.smoothing != 0.0F ? cross_entropy<TunedAccess, true> : cross_entropy<TunedAccess, false>;
  }
  launch(gpu, kernel,
         {dim3(smaller<int64_t>(op.logits.rows, gpu.multiprocessors)), kThreads,
          round_up(cached, kLogitPack) * bytes},
         op, cached);
}

void run(const SoftmaxStatsForward& op, const Gpu& gpu) {
  const Matrix& logits = op.shard.logits;
  launch(gpu, logits.dtype == DType::bf16 ? softmax_stats<TunedAccess> : softmax_stats<AlignedAccess>,
         {dim3(logits.rows), kThreads}, op);
}

void run(const SoftmaxStatsBackward& op, const Gpu& gpu) {
  const Matrix& logits = op.shard.logits;
  for_each_pack<kLogitPack>(gpu, logits.rows, round_up(logits.cols, kLogitPack),
                            SoftmaxStatsBackwardPack<AlignedAccess>{op});
}

void run(const CheckShifts& op, const Gpu& gpu) {
  for_each_row(gpu, op.exponentials.values.rows, op.exponentials.tiles(), CheckShiftRow{op});
}

void run(const NormalizeRows& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const FinishHiddenGradient& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
