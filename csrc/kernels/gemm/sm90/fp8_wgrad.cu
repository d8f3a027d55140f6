// The wgrad GEMM on columnwise FP8 operands. A cluster of two blocks computes 256 x 256 of the result, and
// its blocks share the loads of the input.
#include "kernels/gemm/sm90/fp8_wgrad_producer.cuh"
#include "kernels/gemm/sm90/wgrad_epilogues.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Fp8WgradStep {
  static __device__ __forceinline__ void run(const Stage& stage, int strip, int step, bool accumulate,
                                             float (&accumulators)[kAccumulators]) {
    issue_wgmma<gmma::MMA_64x256x32_F32E5M2E4M3_SS_TN<>>(
        columnwise_descriptor<kTileM>(stage.a[0], strip * kBox, step),
        columnwise_descriptor<kTileN>(stage.b[0], 0, step), accumulate, accumulators);
  }
};

// Rows past the result's end are computed from stale data in the stage, and the TMA store drops them.
template <class Epilogue>
__device__ __forceinline__ void consume(Consumer& consumer, Epilogue epilogue) {
  for (Fp8WgradChunk chunk; consumer.read_tile_info(chunk);) {
    if (__all_sync(kAllLanes, consumer.first_row() / kBox * kBox >= chunk.tile.rows)) {
      consumer.skip_stages(max(1, (chunk.steps + kStageSteps - 1) / kStageSteps));
      continue;
    }
    float accumulators[kAccumulators];
#pragma unroll 1
    for (bool accumulate = false;; accumulate = true) {
      consumer.mainloop<Fp8WgradStep, false>(chunk.steps, accumulate, accumulators, epilogue);
      // No MMA is in flight here, but without this wait ptxas cannot prove that, and serialises the MMAs.
      cute::warpgroup_wait<0>();
      fence_registers(accumulators);
#pragma unroll
      for (float& value : accumulators) value *= chunk.scale;
      if (!chunk.continues) break;
      consumer.read_tile_info(chunk);
    }
    if (chunk.steps == 0) consumer.skip_stages(1);
    // TMA stores are unordered, so the store that this chunk adds to must have completed.
    if (chunk.accumulate && WarpTeam::lane() == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    const Fp8WgradTile tile = chunk.tile;
    consumer.begin_epilogue(epilogue, accumulators,
                            {tile.n, tile.m + consumer.first_row(), tile.group, chunk.accumulate});
  }
  consumer.finish_epilogue(epilogue);
}

__device__ __forceinline__ void produce(const Fp8WgradArguments& arguments, Producer<false>& producer) {
  DynamicTileScheduler scheduler(arguments.schedule, /*is_leader=*/threadIdx.x < kWarpSize);
  const unsigned run_end_mask = arguments.find_run_ends();
  const auto is_empty = [&](int index) {
    Fp8WgradTile tile;
    return arguments.results.accumulates && arguments.find_tile(index, tile) &&
           arguments.next_run(0, run_end_mask, tile.group).fp8_tiles == 0;
  };
  for (Fp8WgradTile tile; arguments.find_tile(scheduler.next(is_empty), tile);)
    load_fp8_wgrad_tile(arguments, producer, tile, run_end_mask);
  producer.publish_end();
  scheduler.finish();
}

template <class Epilogue>
__global__ void __launch_bounds__(kGemmThreads, 1)
    sm90_fp8_wgrad(const __grid_constant__ Fp8WgradArguments arguments) {
  run_pipeline<false, kStageSteps>(
      [&](Producer<false> producer) { produce(arguments, producer); },
      [&](Consumer consumer) TIGON_INLINE_LAMBDA { consume(consumer, Epilogue{arguments.results}); });
}

// Returns how many tiles are not split. If the last wave would leave at least half of the clusters idle, each
// of its tiles is split in two, and the wave takes about half the time.
int unsplit_tiles(int tiles, const Gpu& gpu) {
  const int clusters = gpu.multiprocessors / kClusterSize;
  return 2 * (tiles % clusters) <= clusters ? tiles - tiles % clusters : tiles;
}

}  // namespace

void run(const Fp8Wgrad& op, const Gpu& gpu) {
  require(!op.terms.empty() && op.terms.size() <= kMaxFp8Terms, "FP8 wgrad GEMM: a launch takes 1 to ",
          kMaxFp8Terms, " terms");
  const int64_t height = op.out.rows / op.groups.count;
  const auto tiles_m = static_cast<int>(ceil_div(height, kClusterSize * kTileM));
  const auto tiles_n = static_cast<int>(ceil_div(op.out.cols, kTileN));
  const auto tiles = static_cast<int>(op.groups.count * tiles_m * tiles_n);
  Fp8WgradArguments arguments{.results = {.out = tensor_map(op.out, op.groups.count, kWarpRows),
                                          .width = static_cast<int>(op.out.cols),
                                          .accumulates = op.accumulate},
                              .by_size = op.groups.by_size,
                              .schedule = TileSchedule::dynamic(gpu),
                              .term_count = static_cast<int>(op.terms.size()),
                              .groups = static_cast<int>(op.groups.count),
                              .gradient_cols = static_cast<int>(op.gradient_cols),
                              .first_col = static_cast<int>(op.first_col),
                              .height = static_cast<int>(height),
                              .unsplit_tiles = op.groups.count > 1 ? tiles : unsplit_tiles(tiles, gpu),
                              .m_is_fastest = tiles_m < tiles_n,
                              .divide_by_shorter_side = smaller(tiles_m, tiles_n),
                              .divide_by_group_tiles = tiles_m * tiles_n};
  for (size_t i = 0; i < op.terms.size(); ++i) {
    const Fp8WgradTerm& term = arguments.terms[i] = op.terms[i];
    const int64_t fp8_tiles = ceil_div(term.rows, kFp8TileRows);
    arguments.gradients[i] = GradientBox::map(term.gradient, fp8_tiles, op.gradient_cols);
    arguments.inputs[i] = MulticastColumnwiseBox::map(term.input, fp8_tiles, op.out.cols);
  }
  launch(gpu, op.out.dtype == DType::f32 ? sm90_fp8_wgrad<StoreFp32> : sm90_fp8_wgrad<Store>,
         arguments.schedule.grid(), arguments);
}

}  // namespace tigon
