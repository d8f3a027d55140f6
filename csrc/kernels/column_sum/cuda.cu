#include "core/access.h"
#include "core/launch.cuh"
#include "kernels/column_sum/column_sum.h"

namespace tigon {
namespace {

constexpr int kThreads = 512;

// A block reads whole cache lines of each row.
template <class A>
constexpr int kBlockColsOf = std::is_same_v<A, TunedAccess> ? 64 : 32;

template <class A>
__global__ void __launch_bounds__(kThreads) column_sum(const __grid_constant__ ColumnSumPair pair) {
  const ColumnSum& op = pair.sums[blockIdx.z];
  constexpr int kBlockCols = kBlockColsOf<A>;
  constexpr int kPacks = kBlockCols / A::width;
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ float warp_sums[kWarps][kBlockCols];
  const int64_t height = ceil_div(op.x.rows, op.out.rows);
  const int64_t end = smaller(op.x.rows, (blockIdx.y + 1) * height);
  const int64_t first_col = int64_t{blockIdx.x} * kBlockCols;
  const int offset = threadIdx.x % kPacks * A::width;

  wait_for_previous_kernel();
  Floats<A::width> sum{};
  if (first_col + offset < op.x.cols) {
#pragma unroll 8
    for (int64_t row = blockIdx.y * height + threadIdx.x / kPacks; row < end; row += kThreads / kPacks) {
      const auto x = A::load(op.x, row, first_col + offset);
#pragma unroll
      for (int i = 0; i < A::width; ++i) sum[i] += x[i];
    }
  }
#pragma unroll
  for (int i = 0; i < A::width; ++i) {
    for (int step = kPacks; step < kWarpSize; step *= 2) sum[i] += __shfl_xor_sync(kAllLanes, sum[i], step);
    if (WarpTeam::lane() < kPacks) warp_sums[threadIdx.x / kWarpSize][offset + i] = sum[i];
  }
  __syncthreads();

  const int64_t col = first_col + threadIdx.x;
  if (threadIdx.x >= kBlockCols || col >= op.x.cols) return;
  float total = op.accumulate ? element(op.out, blockIdx.y, col) : 0.0F;
  for (int warp = 0; warp < kWarps; ++warp) total += warp_sums[warp][threadIdx.x];
  set_element(op.out, blockIdx.y, col, total);
}

void launch_sums(const ColumnSumPair& pair, int count, const Gpu& gpu) {
  const ColumnSum& op = pair.sums[0];
  const auto launch_with = [&]<class A>(A) {
    const dim3 blocks(ceil_div(op.x.cols, kBlockColsOf<A>), op.out.rows, count);
    launch(gpu, column_sum<A>, {.blocks = blocks, .threads = kThreads, .programmatic_launch = true}, pair);
  };
  if (op.x.dtype == DType::f32 && all_aligned({op.x, pair.sums[1].x}, 8))
    return launch_with(Access<float, 8>{});
  with_access({op.x, pair.sums[1].x}, launch_with);
}

}  // namespace

void run(const ColumnSum& op, const Gpu& gpu) { launch_sums({{op, op}}, 1, gpu); }
void run(const ColumnSumPair& op, const Gpu& gpu) { launch_sums(op, 2, gpu); }

}  // namespace tigon
