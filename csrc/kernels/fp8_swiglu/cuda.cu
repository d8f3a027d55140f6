// A block computes one FP8 tile. Its values stay in shared memory until their rows' amaxes are known.
#include "core/launch.cuh"
#include "kernels/fp8_swiglu/tile.h"
#include "kernels/fp8_swiglu/with_amax.h"

namespace tigon {
namespace {

// The backward pass has twice the columns, and needs a warp for each row to keep enough bytes in flight.
TIGON_INLINE constexpr int threads_for(bool is_backward) { return is_backward ? 512 : 256; }
constexpr int kResidentThreads = kIsSm90Code ? 1024 : 512;

// This access stores to shared memory, which TunedAccess cannot do.
struct SharedAccess : TunedAccess {
  static __device__ void store(const Matrix& matrix, int64_t row, int64_t col, const Floats<width>& floats) {
    *reinterpret_cast<uint4*>(matrix.at<BFloat16>(row, col)) = {
        narrow_pair(floats[0], floats[1]), narrow_pair(floats[2], floats[3]),
        narrow_pair(floats[4], floats[5]), narrow_pair(floats[6], floats[7])};
  }
};

template <bool kBackward, bool kPrescales, bool kShared, int kThreads = threads_for(kBackward)>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    swiglu_to_fp8(const __grid_constant__ SwigluToFp8 op) {
  extern __shared__ __align__(16) float amaxes[];
  const int64_t cols = op.result.values.cols;
  // The last rows go first, since they are the most likely to be still in L2.
  const int64_t first_row = int64_t{gridDim.x - 1 - blockIdx.x} * kFp8TileRows;
  const Matrix values = kShared ? Matrix{amaxes + 2 * kFp8TileRows, DType::bf16, kFp8TileRows, cols, cols}
                                : op.result.values.block(first_row, 0, kFp8TileRows, cols);
  const SwigluTile<TunedAccess, std::conditional_t<kShared, SharedAccess, TunedAccess>, kBackward> tile{
      op, first_row, values, amaxes};
  wait_for_previous_kernel();
  if (!tile.is_valid()) {
    if (threadIdx.x < kFp8TileRows) tile.skip_row(threadIdx.x);
    return;
  }
#pragma unroll 1
  for (int tile_row = threadIdx.x / kWarpSize; tile_row < kFp8TileRows; tile_row += kThreads / kWarpSize)
    tile.compute_row(WarpTeam{}, tile_row);
  __syncthreads();
#pragma unroll 1
  for (int col = threadIdx.x * kFp8FragmentCols; col < cols; col += kThreads * kFp8FragmentCols)
    tile.template cast_fragment<kPrescales>(col);
}

}  // namespace

void run(const SwigluToFp8& op, const Gpu& gpu) {
  const bool is_shared = !op.result.values.present();
  with_direction(op, [&]<class Backward, class Prescales>(Backward, Prescales) {
    launch(gpu,
           is_shared ? swiglu_to_fp8<Backward::value, Prescales::value, true>
                     : swiglu_to_fp8<Backward::value, Prescales::value, false>,
           {.blocks = dim3(op.x.rows / kFp8TileRows),
            .threads = threads_for(Backward::value),
            .shared_bytes = swiglu_tile_bytes(is_shared ? op.result.values.cols : 0),
            .programmatic_launch = true},
           op);
  });
}

void run(const SwigluWithAmax& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
