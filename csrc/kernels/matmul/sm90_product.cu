// The grouped product on Hopper, with nothing after it.
#include "kernels/matmul/problem.cuh"
#include "kernels/matmul/sm90_groups.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Arguments {
  GroupOperands operands;
  CUtensorMap out;
  bool accumulate;
};

template <bool kTransposed, bool kGathers>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_product(const __grid_constant__ Arguments arguments) {
  const GroupPipeline<kTransposed, kGathers> pipeline{arguments.operands};
  run_pipeline<kGathers>(
      [&](Producer<kGathers> producer) {
        GroupWalk walk(arguments.operands);
        for (GroupTile tile; walk.next(tile);) pipeline.send(producer, tile, [](int) {});
      },
      [&](Consumer consumer) {
        pipeline.consume(
            consumer, 0, [](int) {},
            [&](int across, int row, float(&sums)[kSums]) {
              consumer.send_all<BFloat16>(arguments.out, across * kTileN, row, 0, arguments.accumulate, sums);
            });
      });
}

template <bool kGathers>
auto kernel_for(bool transposed) {
  return transposed ? sm90_product<true, kGathers> : sm90_product<false, kGathers>;
}

}  // namespace

void run_sm90(const GroupedProduct& op, const Gpu& gpu) {
  launch(gpu, op.a_rows != nullptr ? kernel_for<true>(op.transposed) : kernel_for<false>(op.transposed),
         pipeline_grid(gpu),
         Arguments{GroupOperands::of(op, ceil_div(op.out.cols, kTileN)), tensor_map(op.out, 1, kWarpRows),
                   op.accumulate});
}

}  // namespace tigon
