// The grouped GEMM for Hopper whose epilogue only stores the result, or accumulates it into `out`.
#include "kernels/gemm/problem.cuh"
#include "kernels/gemm/sm90/grouped.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Arguments {
  GroupOperands operands;
  Results results;
};

template <bool kTransposed, bool kGathers>
__global__ void __launch_bounds__(kGemmThreads, 1)
    sm90_grouped_gemm(const __grid_constant__ Arguments arguments) {
  GroupPipeline<kTransposed, kGathers>{arguments.operands}.run(Store{{arguments.results}});
}

template <bool kGathers>
auto kernel_for(bool transposed) {
  return transposed ? sm90_grouped_gemm<true, kGathers> : sm90_grouped_gemm<false, kGathers>;
}

}  // namespace

void run_sm90(const GroupedGemm& op, const Gpu& gpu) {
  Arguments arguments{GroupOperands::of(op, gpu, op.out.cols), Results::of(op.out, {}, {}, op.out.cols)};
  arguments.results.accumulates = op.accumulate;
  launch(gpu, op.a_rows != nullptr ? kernel_for<true>(op.transposed) : kernel_for<false>(op.transposed),
         arguments.operands.schedule.grid(), arguments);
}

}  // namespace tigon
