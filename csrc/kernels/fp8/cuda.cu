#include "core/launch.cuh"
#include "kernels/fp8/loops.h"

namespace tigon {
namespace {

constexpr int kThreads = 1024;
constexpr unsigned kMaxClusterSize = 8;
constexpr int kFragmentThreads = 128;
constexpr int kTileThreads = kFp8TileRows * kWarpSize;
constexpr unsigned kAdjacentTiles = 4;
constexpr int kBandCols = kWarpSize * kFp8FragmentCols;

// Several blocks form one cluster. The first stores its amax, and the others then merge theirs into it. An
// integer atomic can do that, because non-negative floats are ordered like their bits.
__global__ void __launch_bounds__(kThreads) prescaled_amax(PrescaledAmax op) {
  wait_for_previous_kernel();
  const float amax = find_prescaled_amax(op, BlockTeam<kThreads>{}, blockIdx.x, gridDim.x);
  if (global_thread() == 0) *op.amax = amax;
#if __CUDA_ARCH__ >= 900
  if (gridDim.x == 1) return;
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  if (threadIdx.x == 0 && blockIdx.x > 0) atomicMax(reinterpret_cast<int*>(op.amax), __float_as_int(amax));
#endif
}

// Each thread has 16 loads in flight. With more resident blocks it would spill registers, and take 10%
// longer. A prescaling transpose needs the most, for its two formats and its addresses.
template <class Body>
constexpr int kResidentBlocks = kIsSm90Code ? 3 : 2;
template <class A>
constexpr int kResidentBlocks<CastFragment<A, true, CastMode::transposed>> = 2;

template <class Body>
__global__ void __launch_bounds__(kFragmentThreads, kResidentBlocks<Body>)
    fp8_fragment_loop(unsigned count, unsigned fragments_per_band, Body body) {
  const unsigned index = blockIdx.x * kFragmentThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (index < count)
    body(index / fragments_per_band,
         (blockIdx.y * fragments_per_band + index % fragments_per_band) * kFp8FragmentCols);
}

// For a plain transpose, neighbouring lanes take the same columns of neighbouring tiles, so that their stores
// are adjacent.
template <class Body>
__global__ void __launch_bounds__(kFragmentThreads, kResidentBlocks<Body>)
    fp8_transposing_loop(unsigned tiles, unsigned fragments_per_tile, Body body) {
  const unsigned index = blockIdx.x * kFragmentThreads + threadIdx.x;
  const unsigned fragment = index / kAdjacentTiles;
  const unsigned tile = fragment / fragments_per_tile * kAdjacentTiles + index % kAdjacentTiles;
  wait_for_previous_kernel();
  if (tile < tiles) body(tile, fragment % fragments_per_tile * kFp8FragmentCols);
}

// A block casts one FP8 tile. It has its SM's cache to itself, so its second read of the tile hits that
// cache.
__global__ void __launch_bounds__(kTileThreads, 1)
    fp8_cast_transpose(const __grid_constant__ CastTranspose op) {
  constexpr CastMode kMode = kIsSm90Code ? CastMode::plain : CastMode::cached;  // which takes fewer registers
  const int64_t order = blockIdx.x;
  const int64_t row = tile_in_reverse_order(order, op.values.rows) * kFp8TileRows + threadIdx.x / kWarpSize;
  wait_for_previous_kernel();
  if (row < op.values.rows) RowAmaxBody<TunedAccess>{op.amax_pass()}(WarpTeam{}, row);
  __syncthreads();
#pragma unroll 1
  for (int64_t col = threadIdx.x * kFp8FragmentCols; col < op.values.cols;
       col += kTileThreads * kFp8FragmentCols)
    CastFragment<TunedAccess, false, kMode>{op.cast_pass()}(order, col);
}

// A gathered row is read once for each of its experts, and only a band of the rows' columns stays in L2 for
// that long. A gathering kernel therefore goes through all rows of one band before it starts the next.
template <class Body>
void for_each_fragment(const Gpu& gpu, int64_t cols, const Body& body) {
  const int64_t band = Body::kGathers && cols % kBandCols == 0 ? kBandCols : cols;
  const auto fragments_per_band = static_cast<unsigned>(band / kFp8FragmentCols);
  const auto tiles = static_cast<unsigned>(ceil_div(body.padded_rows(), kFp8TileRows));
  if (tiles == 0) return;
  const auto count = static_cast<unsigned>(round_up(tiles, Body::kIsPlainTranspose ? kAdjacentTiles : 1) *
                                           fragments_per_band);
  const Grid grid{.blocks = dim3(ceil_div(count, kFragmentThreads), cols / band),
                  .threads = kFragmentThreads,
                  .programmatic_launch = true};
  if constexpr (Body::kIsPlainTranspose) {
    launch(gpu, fp8_transposing_loop<Body>, grid, tiles, fragments_per_band, body);
  } else {
    launch(gpu, fp8_fragment_loop<Body>, grid, count, fragments_per_band, body);
  }
}

}  // namespace

void run(const RowAmax& op, const Gpu& gpu) {
  with_access({op.values},
              [&]<class A>(A) { for_each_row(gpu, op.values.rows, op.values.cols, RowAmaxBody<A>{op}); });
}
void run(const PrescaledAmax& op, const Gpu& gpu) {
  const unsigned blocks = can_use_clusters(gpu) ? kMaxClusterSize : 1;
  launch(gpu, prescaled_amax,
         {.blocks = blocks, .threads = kThreads, .cluster = blocks, .programmatic_launch = true}, op);
}
void run(const CastToFp8& op, const Gpu& gpu) {
  with_fragment_body(op, [&](const auto& body) { for_each_fragment(gpu, op.values.cols, body); });
}
void run(const CastTranspose& op, const Gpu& gpu) {
  launch(gpu, fp8_cast_transpose,
         {.blocks = dim3(ceil_div(op.values.rows, kFp8TileRows)),
          .threads = kTileThreads,
          .programmatic_launch = true},
         op);
}
void run(const TransposeFp8& op, const Gpu& gpu) {
  with_fragment_body(op, [&](const auto& body) { for_each_fragment(gpu, op.cols, body); });
}
void run(const GemmScales& op, const Gpu& gpu) { run_loops(op, gpu); }
void run(const CastFromFp8& op, const Gpu& gpu) { run_loops(op, gpu); }

}  // namespace tigon
