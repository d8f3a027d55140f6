#include "core/launch.cuh"
#include "kernels/fp8/loops.h"

namespace tigon {
namespace {

constexpr int kThreads = 1024;
constexpr int kPatchThreads = 128;
constexpr int kBandCols = kWarpSize * kPatchCols;

__global__ void __launch_bounds__(kThreads) folded_peak(FoldedPeak op) {
  await_inputs();
  find_folded_peak(op, BlockTeam<kThreads>{});
}

// A thread has 16 loads in flight, and so needs more registers than the common loop's blocks would leave it.
template <class Body>
__global__ void __launch_bounds__(kPatchThreads, 4) patch_loop(unsigned count, unsigned across, Body body) {
  const unsigned index = blockIdx.x * kPatchThreads + threadIdx.x;
  await_inputs();
  if (index < count) body(index / across, (blockIdx.y * across + index % across) * kPatchCols);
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

void run(const RowPeaks& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const FoldedPeak& op, const Gpu& gpu) {
  launch(gpu, folded_peak, {.blocks = 1, .threads = kThreads, .starts_early = true}, op);
}
void run(const ToFp8& op, const Gpu& gpu) {
  with_patch(op, [&](const auto& body) {
    for_each_patch(gpu, op.count, op.values.cols, op.index != nullptr, body);
  });
}
void run(const RowsToSlabs& op, const Gpu& gpu) {
  with_patch(op,
             [&](const auto& body) { for_each_patch(gpu, op.count, op.cols, op.index != nullptr, body); });
}
void run(const FromFp8& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
