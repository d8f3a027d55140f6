#include "core/launch.cuh"
#include "kernels/fp8/loops.h"

namespace tigon {
namespace {

constexpr int kThreads = 1024;
constexpr unsigned kLargestCluster = 8;
constexpr int kPatchThreads = 128;
constexpr int kSlabThreads = kSlabRows * kWarpSize;
constexpr int kBandCols = kWarpSize * kPatchCols;

// Several blocks form one cluster, and the others raise what the first has stored. Peaks sort as their bits
// do.
__global__ void __launch_bounds__(kThreads) folded_peak(FoldedPeak op) {
  wait_for_previous_kernel();
  const float peak = find_folded_peak(op, BlockTeam<kThreads>{}, blockIdx.x, gridDim.x);
  if (global_thread() == 0) *op.peak = peak;
#if __CUDA_ARCH__ >= 900
  if (gridDim.x == 1) return;
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (threadIdx.x == 0 && blockIdx.x > 0) atomicMax(reinterpret_cast<int*>(op.peak), __float_as_int(peak));
#endif
}

// As the common loop, but it starts early, since it is too short to make up for the wait between launches.
template <class A>
__global__ void __launch_bounds__(kLoopThreads) row_peaks(RowPeaksRow<A> body) {
  const int64_t row = global_thread() / kWarpSize;
  wait_for_previous_kernel();
  if (row < body.op.values.rows) body(WarpTeam{}, row);
}

// A thread has 16 loads in flight. With more blocks it would spill registers, and take a tenth longer.
template <class Body>
__global__ void __launch_bounds__(kPatchThreads, 3) patch_loop(unsigned count, unsigned across, Body body) {
  const unsigned index = blockIdx.x * kPatchThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (index < count) body(index / across, (blockIdx.y * across + index % across) * kPatchCols);
}

// A block takes one slab, and has its multiprocessor's cache to itself, from which it reads the slab again.
template <class A>
__global__ void __launch_bounds__(kSlabThreads, 1) to_both_layouts(const __grid_constant__ ToBothLayouts op) {
  const int64_t turn = blockIdx.x;
  const int64_t row = slab_in_turn(turn, op.values.rows) * kSlabRows + threadIdx.x / kWarpSize;
  wait_for_previous_kernel();
  if (row < op.values.rows) RowPeaksRow<A>{op.first()}(WarpTeam{}, row);
  __syncthreads();
#pragma unroll 1
  for (int64_t col = threadIdx.x * kPatchCols; col < op.values.cols; col += kSlabThreads * kPatchCols)
    ToFp8Patch<A, false>{op.second()}(turn, col);
}

// A picked row is read once for each of its experts, and only a band of the rows' columns stays in L2 for
// that long. So it then goes through all rows of one band before the next.
template <class Body>
void for_each_patch(const Gpu& gpu, int64_t rows, int64_t cols, bool picks, const Body& body) {
  const int64_t band = picks && cols % kBandCols == 0 ? kBandCols : cols;
  const auto across = static_cast<unsigned>(band / kPatchCols);
  const auto count = static_cast<unsigned>(ceil_div(rows, kSlabRows) * across);
  if (count == 0) return;
  launch(gpu, patch_loop<Body>,
         {.blocks = dim3(ceil_div(count, kPatchThreads), cols / band),
          .threads = kPatchThreads,
          .starts_early = true},
         count, across, body);
}

}  // namespace

void run(const RowPeaks& op, const Gpu& gpu) {
  const Grid grid{.blocks = dim3(ceil_div(op.values.rows * kWarpSize, kLoopThreads)),
                  .threads = kLoopThreads,
                  .starts_early = true};
  with_access({op.values}, [&]<class A>(A) { launch(gpu, row_peaks<A>, grid, RowPeaksRow<A>{op}); });
}
void run(const FoldedPeak& op, const Gpu& gpu) {
  const unsigned blocks = can_use_clusters(gpu) ? kLargestCluster : 1;
  launch(gpu, folded_peak, {.blocks = blocks, .threads = kThreads, .cluster = blocks, .starts_early = true},
         op);
}
void run(const ToFp8& op, const Gpu& gpu) {
  with_patch(op, [&](const auto& body) {
    for_each_patch(gpu, op.count, op.values.cols, op.index != nullptr, body);
  });
}
void run(const ToBothLayouts& op, const Gpu& gpu) {
  launch(gpu, all_bf16({op.values}) ? to_both_layouts<TunedAccess> : to_both_layouts<AlignedAccess>,
         {.blocks = dim3(ceil_div(op.values.rows, kSlabRows)), .threads = kSlabThreads, .starts_early = true},
         op);
}
void run(const RowsToSlabs& op, const Gpu& gpu) {
  with_patch(op,
             [&](const auto& body) { for_each_patch(gpu, op.count, op.cols, op.index != nullptr, body); });
}
void run(const FromFp8& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
