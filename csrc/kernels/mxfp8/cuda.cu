// A block takes one tile, which it stages in shared memory.
#include "core/launch.cuh"
#include "kernels/mxfp8/tile.h"

namespace tigon {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 3 : 2)
    cast_to_mxfp8(const __grid_constant__ CastToMxfp8 op, unsigned across) {
  extern __shared__ uint4 staged[];
  // The last rows go first, since they are the likeliest to be still in L2.
  const unsigned index = gridDim.x - 1 - blockIdx.x;
  wait_for_previous_kernel();
  const MxTileQuantizer<T> tile(op, index / across, index % across, reinterpret_cast<T*>(staged));
  if (!tile.has_work()) return;
  tile.stage(BlockTeam<kThreads>{});
  __syncthreads();
  tile.quantize(BlockTeam<kThreads>{});
}

template <class T>
void launch_tiles(const CastToMxfp8& op, const Gpu& gpu) {
  const auto across = static_cast<unsigned>(op.layout.col_tiles);
  launch(gpu, cast_to_mxfp8<T>,
         {.blocks = dim3(op.layout.row_tiles * across),
          .threads = kThreads,
          .shared_bytes = MxTileQuantizer<T>::kStagedElements * sizeof(T),
          .programmatic_launch = true},
         op, across);
}

}  // namespace

void run(const TileGroups& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const CastToMxfp8& op, const Gpu& gpu) {
  op.values.dtype == DType::bf16 ? launch_tiles<BFloat16>(op, gpu) : launch_tiles<float>(op, gpu);
}
void run(const CastFromMxfp8& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
