// A block takes one slab, whose values wait in shared memory for their rows' peaks.
#include "core/launch.cuh"
#include "kernels/fp8_swiglu/slab.h"

namespace tigon {
namespace {

// The backward pass has twice the columns, and keeps enough bytes on their way only with a warp for each row.
TIGON_INLINE constexpr int threads_for(bool is_backward) { return is_backward ? 512 : 256; }
constexpr int kResidentThreads = 1024;

// TunedAccess stores to global memory only.
struct SharedAccess : TunedAccess {
  static __device__ void store(const Matrix& matrix, int64_t row, int64_t col, const Floats<width>& floats) {
    *reinterpret_cast<uint4*>(matrix.at<BFloat16>(row, col)) = {
        narrow_pair(floats[0], floats[1]), narrow_pair(floats[2], floats[3]),
        narrow_pair(floats[4], floats[5]), narrow_pair(floats[6], floats[7])};
  }
};

template <bool kBackward, bool kFolds, bool kShared, int kThreads = threads_for(kBackward)>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    swiglu_to_fp8(const __grid_constant__ SwigluToFp8 op) {
  extern __shared__ __align__(16) float peaks[];
  const int64_t cols = op.result.values.cols;
  // The last rows are the likeliest to be still in L2.
  const int64_t first = int64_t{gridDim.x - 1 - blockIdx.x} * kSlabRows;
  const Matrix values = kShared ? Matrix{peaks + 2 * kSlabRows, DType::bf16, kSlabRows, cols, cols}
                                : op.result.values.block(first, 0, kSlabRows, cols);
  const SwigluSlab<TunedAccess, std::conditional_t<kShared, SharedAccess, TunedAccess>, kBackward> slab{
      op, first, values, peaks};
  wait_for_previous_kernel();
  if (!slab.is_live()) {
    if (threadIdx.x < kSlabRows) slab.skip_row(threadIdx.x);
    return;
  }
#pragma unroll 1
  for (int place = threadIdx.x / kWarpSize; place < kSlabRows; place += kThreads / kWarpSize)
    slab.compute_row(WarpTeam{}, place);
  __syncthreads();
#pragma unroll 1
  for (int col = threadIdx.x * kPatchCols; col < cols; col += kThreads * kPatchCols)
    slab.template encode_patch<kFolds>(col);
}

}  // namespace

void run(const SwigluToFp8& op, const Gpu& gpu) {
  const bool is_shared = !op.result.values.present();
  with_direction(op, [&]<class Backward, class Folds>(Backward, Folds) {
    launch(gpu,
           is_shared ? swiglu_to_fp8<Backward::value, Folds::value, true>
                     : swiglu_to_fp8<Backward::value, Folds::value, false>,
           {.blocks = dim3(op.x.rows / kSlabRows),
            .threads = threads_for(Backward::value),
            .shared_bytes = slab_bytes(is_shared ? op.result.values.cols : 0),
            .starts_early = true},
           op);
  });
}

}  // namespace tigon
