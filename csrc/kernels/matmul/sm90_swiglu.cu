// The two expert products that meet the activation.
#include "kernels/matmul/sm90_epilogues.cuh"
#include "kernels/matmul/sm90_groups.cuh"

namespace tigon {
namespace {

using namespace sm90;

static_assert(kSwigluAlignment == kBox && kSwigluTileWidth == kTileN);

struct Arguments {
  GroupOperands operands;
  Results results;
  CUtensorMap pre_activation;
  const float* scales;
  Matrix grad_scales;

  __device__ RowScales scales_at(int row) const {
    const float* first = scales + row + WarpTeam::lane() / 4;
    return {{first[0], first[8]}};
  }
};

__global__ void __launch_bounds__(kProductThreads, 1) sm90_swiglu(const __grid_constant__ Arguments arguments) {
  using Pipeline = GroupPipeline</*kTransposed=*/true, /*kGathers=*/true, /*kInterleaved=*/true>;
  const Pipeline pipeline{arguments.operands};
  run_pipeline<true>(
      [&](Producer<true> producer) {
        GroupWalk walk(arguments.operands);
        for (GroupTile tile; walk.next(tile);) pipeline.send(producer, tile, [](int) {});
      },
      [&](Consumer consumer) {
        RowScales scales;
        pipeline.consume(
            consumer, 0, [&](int row) { scales = arguments.scales_at(row); },
            [&](int across, int row, float(&sums)[kSums]) {
#pragma unroll
              for (int col = 0; col < Pipeline::kTileWidth; col += kBox) {
                finish_activation<Activation::swiglu>(consumer, arguments.results, sums + col,
                                                      across * Pipeline::kTileWidth + col, row, scales);
              }
            });
      });
}

__device__ __forceinline__ void store_scale_gradients(const RowScales& scales, float* first) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = WarpTeam::sum(scales.gradients[half], 4);
    if (WarpTeam::lane() % 4 == 0) first[WarpTeam::lane() / 4 + 8 * half] = sum;
  }
}

__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_swiglu_gradient(const __grid_constant__ Arguments arguments) {
  const GroupPipeline</*kTransposed=*/false, /*kGathers=*/true> pipeline{arguments.operands};
  run_pipeline<true>(
      [&](Producer<true> producer) {
        GroupWalk walk(arguments.operands);
        for (GroupTile tile; walk.next(tile);) {
          const Side<2> side{arguments.pre_activation, arguments.results.width, tile.row, kStripSpacing,
                             tile.across * kTileN};
          pipeline.send(producer, tile, [&](int stages_left) { side.prefetch(stages_left); });
          side.send(producer);
        }
      },
      [&](Consumer consumer) {
        RowScales scales;
        pipeline.consume(
            consumer, kChunks, [&](int row) { scales = arguments.scales_at(row); },
            [&](int across, int row, float(&sums)[kSums]) {
#pragma unroll
              for (int col = 0; col < kTileN; col += kBox) {
                finish_gradient<Activation::swiglu>(consumer, arguments.results, sums + col / 2,
                                                    across * kTileN + col, row, scales);
              }
              store_scale_gradients(scales, arguments.grad_scales.at<float>(across, row));
            });
      });
}

}  // namespace

void run(const GroupedSwiglu& op, const Gpu& gpu) {
  const int64_t width = op.activated.cols;
  launch(gpu, sm90_swiglu, pipeline_grid(gpu),
         Arguments{.operands = GroupOperands::of(op.product, ceil_div(width, kTileN / 2), width),
                   .results = Results::of(op.product.out, op.activated, width),
                   .scales = op.scales});
}

void run(const GroupedSwigluGradient& op, const Gpu& gpu) {
  const int64_t width = op.product.b.cols;
  launch(gpu, sm90_swiglu_gradient, pipeline_grid(gpu),
         Arguments{.operands = GroupOperands::of(op.product, ceil_div(width, kTileN)),
                   .results = Results::of(op.product.out, op.activated, width),
                   .pre_activation = tensor_map(op.pre_activation, 1, kBox),
                   .scales = op.scales,
                   .grad_scales = op.grad_scales});
}

}  // namespace tigon
