// Weights' gradients from FP8 slabs. A pair of blocks takes 256 x 256 of the result, and shares the input.
#include "kernels/gemm/sm90/fp8_wgrad_producer.cuh"
#include "kernels/gemm/sm90/tile_scheduler.cuh"
#include "kernels/gemm/sm90/wgrad_epilogues.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct OuterStep {
  static __device__ __forceinline__ void run(const Stage& stage, int strip, int step, bool adds,
                                             float (&sums)[kSums]) {
    issue<gmma::MMA_64x256x32_F32E5M2E4M3_SS_TN<>>(slab_slice<kTileM>(stage.a[0], strip * kBox, step),
                                                   slab_slice<kTileN>(stage.b[0], 0, step), adds, sums);
  }
};

// Rows past the result's end are summed from whatever the stage holds, and the copy engine drops them.
template <class Epilogue>
__device__ __forceinline__ void consume(Consumer& consumer, Epilogue epilogue) {
  for (Stretch stretch; consumer.read_note(stretch);) {
    if (__all_sync(kAllLanes, consumer.first_row() / kBox * kBox >= stretch.tile.rows)) {
      consumer.skip(max(1, (stretch.steps + kStageSteps - 1) / kStageSteps));
      continue;
    }
    float sums[kSums];
#pragma unroll 1
    for (bool adds = false;; adds = true) {
      consumer.multiply<OuterStep, false>(stretch.steps, adds, sums, epilogue);
      // Nothing is in flight, but without this ptxas cannot tell, and serialises the products.
      cute::warpgroup_wait<0>();
      fence_registers(sums);
#pragma unroll
      for (float& sum : sums) sum *= stretch.factor;
      if (!stretch.goes_on) break;
      consumer.read_note(stretch);
    }
    if (stretch.steps == 0) consumer.skip(1);
    // The copy engine keeps no order, so what this adds to must have landed.
    if (stretch.adds && WarpTeam::lane() == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    const Place tile = stretch.tile;
    consumer.hold(epilogue, sums, {tile.n, tile.m + consumer.first_row(), tile.group, stretch.adds});
  }
  consumer.finish(epilogue);
}

__device__ __forceinline__ void produce(const OuterArguments& arguments, Producer<false>& producer,
                                        Tickets tickets) {
  const unsigned ends = arguments.run_ends();
  const auto is_empty = [&](int index) {
    Place tile;
    return arguments.results.accumulates && arguments.find(index, tile) &&
           arguments.run_from(0, ends, tile.group).slabs == 0;
  };
  for (Place tile; arguments.find(tickets.next(is_empty), tile);) send_tile(arguments, producer, tile, ends);
  producer.announce_end();
}

template <class Epilogue>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_fp8_outer_product(const __grid_constant__ OuterArguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  auto& board = *reinterpret_cast<Tickets::Board*>(memory + sizeof(Shared));
  board.clear();
  run_pipeline<false, kStageSteps>(
      [&](Producer<false> producer) {
        produce(arguments, producer, {board, arguments.tiles_taken});
      },
      [&](Consumer consumer) TIGON_INLINE_LAMBDA { consume(consumer, Epilogue{arguments.results}); });
}

// If the last round would leave half of the pairs idle, its tiles are halved, and take about half the time.
int whole_tiles(int tiles, const Gpu& gpu) {
  const int pairs = gpu.multiprocessors / kPairBlocks;
  return 2 * (tiles % pairs) <= pairs ? tiles - tiles % pairs : tiles;
}

}  // namespace

void run(const Fp8Wgrad& op, const Gpu& gpu) {
  require(!op.terms.empty() && op.terms.size() <= kMaxFp8Terms, "product: a sum takes 1 to ", kMaxFp8Terms,
          " terms");
  const int64_t height = op.out.rows / op.groups.count;
  const auto down = static_cast<int>(ceil_div(height, kPairBlocks * kTileM));
  const auto across = static_cast<int>(ceil_div(op.out.cols, kTileN));
  const auto tiles = static_cast<int>(op.groups.count * down * across);
  OuterArguments arguments{.results = {.out = tensor_map(op.out, op.groups.count, kWarpRows),
                                       .width = static_cast<int>(op.out.cols),
                                       .accumulates = op.accumulate},
                           .by_size = op.groups.by_size,
                           .tiles_taken = op.tiles_taken,
                           .term_count = static_cast<int>(op.terms.size()),
                           .groups = static_cast<int>(op.groups.count),
                           .gradient_cols = static_cast<int>(op.gradient_cols),
                           .first_col = static_cast<int>(op.first_col),
                           .height = static_cast<int>(height),
                           .whole_tiles = op.groups.count > 1 ? tiles : whole_tiles(tiles, gpu),
                           .runs_down = down < across,
                           .by_shorter_side = smaller(down, across),
                           .by_group_tiles = down * across};
  for (size_t i = 0; i < op.terms.size(); ++i) {
    const Fp8WgradTerm& term = arguments.terms[i] = op.terms[i];
    const int64_t slabs = ceil_div(term.rows, kSlabRows);
    arguments.gradients[i] = GradientSlabs::map(term.gradient, slabs, op.gradient_cols);
    arguments.inputs[i] = SharedSlabs::map(term.input, slabs, op.out.cols);
  }
  Grid grid = pipeline_grid(gpu);
  grid.shared_bytes += sizeof(Tickets::Board);
  launch(gpu, op.out.dtype == DType::f32 ? sm90_fp8_outer_product<StoreWide> : sm90_fp8_outer_product<Store>,
         grid, arguments);
}

}  // namespace tigon
