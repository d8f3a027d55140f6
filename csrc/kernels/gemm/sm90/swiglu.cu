// The two expert GEMMs for Hopper that have SwiGLU, or its derivative, as their epilogue.
#include "kernels/gemm/problem.cuh"
#include "kernels/gemm/sm90/grouped.cuh"

namespace tigon {
namespace {

using namespace sm90;

static_assert(kSwigluAlignment == kBox && kSwigluTileWidth == kTileN);

struct Arguments {
  GroupOperands operands;
  Results results;
  const float* scales;
  Matrix grad_scales;
};

struct RoutingScales {
  const Arguments& arguments;
  float values[2];
  float gradients[2];

  __device__ __forceinline__ void load(int row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      values[half] = __ldg(arguments.scales + row + WarpTeam::lane() / 4 + 8 * half);
      gradients[half] = 0.0F;
    }
  }
  __device__ float operator[](int half) const { return values[half]; }
  __device__ void add_gradient(int half, float partial_sum) { gradients[half] += partial_sum; }

  __device__ __forceinline__ void store_gradients(TileCoord strip) {
    float* first = arguments.grad_scales.at<float>(strip.col / kTileN, strip.row + WarpTeam::lane() / 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = WarpTeam::sum(gradients[half], 4);
      if (WarpTeam::lane() % 4 == 0) first[8 * half] = sum;
    }
  }
};

struct SwigluGradient : ActivationGradEpilogue<Activation::swiglu, RoutingScales> {
  // Nothing overlaps the last tile's epilogue, so its inputs are brought into L2 during that tile's MMAs.
  __device__ __forceinline__ void prefetch(TileCoord strip) const {
    for (int col = strip.col; strip.row != kNoRow && col < min(strip.col + kTileN, results.width);
         col += kBox)
      StagingBuffer::prefetch<kParts>(results.aux, {col, strip.row}, results.width);
  }
};

__global__ void __launch_bounds__(kGemmThreads, 1) sm90_swiglu(const __grid_constant__ Arguments arguments) {
  GroupPipeline</*kTransposed=*/true, /*kGathers=*/true, /*kInterleaved=*/true>{arguments.operands}.run(
      ActivationEpilogue<Activation::swiglu, RoutingScales>{{arguments.results}, {arguments}});
}

__global__ void __launch_bounds__(kGemmThreads, 1)
    sm90_swiglu_gradient(const __grid_constant__ Arguments arguments) {
  GroupPipeline</*kTransposed=*/false, /*kGathers=*/true>{arguments.operands}.run(
      SwigluGradient{{{arguments.results}, {arguments}}});
}

}  // namespace

void run_sm90(const GroupedSwiglu& op, const Gpu& gpu) {
  const int64_t width = op.activated.cols;
  const Arguments arguments{.operands = GroupOperands::of(op.gemm, gpu, width, kTileN / 2),
                            .results = Results::of(op.gemm.out, op.activated, {}, width),
                            .scales = op.scales};
  launch(gpu, sm90_swiglu, arguments.operands.schedule.grid(), arguments);
}

void run_sm90(const GroupedSwigluGradient& op, const Gpu& gpu) {
  const int64_t width = op.gemm.b.cols;
  const Arguments arguments{.operands = GroupOperands::of(op.gemm, gpu, width),
                            .results = Results::of(op.gemm.out, op.activated, op.pre_activation, width),
                            .scales = op.scales,
                            .grad_scales = op.grad_scales};
  launch(gpu, sm90_swiglu_gradient, arguments.operands.schedule.grid(), arguments);
}

}  // namespace tigon
