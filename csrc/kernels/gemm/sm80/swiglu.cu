// The two expert GEMMs for sm_80 and later that have SwiGLU, or its derivative, as their epilogue.
#include "kernels/activation/loops.h"
#include "kernels/gemm/sm80/epilogue.cuh"

namespace tigon {
namespace {

using namespace sm80;

static_assert(kSwigluAlignment % kWarpTile == 0 && kSwigluTileWidth == kTileN);

struct Arguments {
  Problem problem;
  const float* scales;
  Matrix activated;
  Matrix pre_activation;
  Matrix grad_scales;
};

__device__ __forceinline__ Floats<kVector> widened(const Vector& vector) {
  return TunedAccess::load({const_cast<Vector*>(&vector)}, 0, 0);
}

// Rows past the group's end are clamped to its last row, so that no load needs a branch.
__device__ int clamped_row(const WarpTile& warp_tile, int row) {
  return smaller(warp_tile.m() + warp_tile.thread_row(row), warp_tile.tile.m_end - 1);
}

struct Swiglu {
  struct Shared {};
  const Arguments& arguments;

  __device__ void prefetch(const Tile& /*tile*/) const {}

  __device__ __forceinline__ void run(Shared& /*shared*/, const WarpTile& warp_tile,
                                      const Accumulators& acc) const {
    const Tile& tile = warp_tile.tile;
    const Problem& problem = arguments.problem;
    if (!warp_tile.is_inside(problem)) return;
    const int col = warp_tile.n() / 2 + warp_tile.thread_col(0);
    float scales[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      scales[row] = __ldg(arguments.scales + clamped_row(warp_tile, row));
    Vector vectors[kThreadRows][2];  // gate, then up
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      if (row % 2 == 0) round_rows<BFloat16, 2>(acc, row, vectors);
      const int slot = warp_tile.m() + warp_tile.thread_row(row);
      if (slot >= tile.m_end || !problem.out.present()) continue;
      store_vectorized(problem.out.at<BFloat16>(slot, col), vectors[row][0]);
      store_vectorized(problem.out.at<BFloat16>(slot, problem.n / 2 + col), vectors[row][1]);
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const auto y =
          activate<Activation::swiglu>(widened(vectors[row][0]), widened(vectors[row][1]), scales[row]);
      const int slot = warp_tile.m() + warp_tile.thread_row(row);
      if (slot < tile.m_end) TunedAccess::store(arguments.activated, slot, col, y);
    }
  }
};

struct SwigluGradient {
  // Holds each warp's partial sums of the routing weights' gradient.
  struct Shared {
    float partial_sums[kWarpsN][kTileM];
  };
  const Arguments& arguments;

  __device__ __forceinline__ void prefetch(const Tile& tile) const {
    const int width = arguments.problem.n;
#pragma unroll 1
    for (int first = 0; first <= width; first += width)
      prefetch_tile(arguments.pre_activation, tile.m, tile.m_end - tile.m, first + tile.n, first + width);
  }

  __device__ __forceinline__ void run(Shared& shared, const WarpTile& warp_tile,
                                      const Accumulators& acc) const {
    const Tile& tile = warp_tile.tile;
    if (warp_tile.is_inside(arguments.problem)) compute_gradients(shared, warp_tile, acc);
    __syncthreads();
    const int row = warp_tile.thread;
    if (row >= smaller(kTileM, tile.m_end - tile.m)) return;
    float total = 0.0F;
#pragma unroll
    for (int warp = 0; warp < kWarpsN; ++warp)
      total += tile.n + warp * kWarpTile < arguments.problem.n ? shared.partial_sums[warp][row] : 0.0F;
    *arguments.grad_scales.at<float>(tile.n / kTileN, tile.m + row) = total;
  }

 private:
  struct RowInputs {
    Vector gates[2];
    Vector ups[2];
    float scale;
  };

  __device__ __forceinline__ RowInputs load_row(const WarpTile& warp_tile, int row) const {
    const int slot = clamped_row(warp_tile, row);
    const auto load = [&](int col) {
      return bit_cast<Vector>(__ldg(
          reinterpret_cast<const uint4*>(arguments.pre_activation.at<BFloat16>(slot, warp_tile.n() + col))));
    };
    const int width = arguments.problem.n;
    return {{load(warp_tile.thread_col(0)), load(warp_tile.thread_col(1))},
            {load(width + warp_tile.thread_col(0)), load(width + warp_tile.thread_col(1))},
            __ldg(arguments.scales + slot)};
  }

  __device__ __forceinline__ void compute_gradients(Shared& shared, const WarpTile& warp_tile,
                                                    const Accumulators& acc) const {
    // Rounding the accumulators frees registers for the inputs of more rows.
    constexpr int kPrefetchRows = 4;
    const Problem& problem = arguments.problem;
    RowInputs inputs[kThreadRows];
    Vector grads[kThreadRows][2];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      if (row < kPrefetchRows) inputs[row] = load_row(warp_tile, row);
      if (row % 2 == 1) round_rows<BFloat16, 2>(acc, row - 1, grads);
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int slot = warp_tile.m() + warp_tile.thread_row(row);
      float partial_sum = 0.0F;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto result = activation_gradients<Activation::swiglu>(
            widened(inputs[row].gates[half]), widened(inputs[row].ups[half]), widened(grads[row][half]),
            inputs[row].scale);
        partial_sum += result.grad_scale;
        if (slot >= warp_tile.tile.m_end) continue;
        const int col = warp_tile.n() + warp_tile.thread_col(half);
        TunedAccess::store(problem.out, slot, col, result.grad_x);
        TunedAccess::store(problem.out, slot, problem.n + col, result.grad_up);
        if (arguments.activated.present()) TunedAccess::store(arguments.activated, slot, col, result.y);
      }
      if (row + kPrefetchRows < kThreadRows)
        inputs[row + kPrefetchRows] = load_row(warp_tile, row + kPrefetchRows);
      partial_sum = WarpTeam::sum(partial_sum, 4);
      if (warp_tile.thread % 4 == 0)
        shared.partial_sums[warp_tile.warp_n(warp_tile.thread)][slot - warp_tile.tile.m] = partial_sum;
    }
  }
};

template <class Producer, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) sm80_swiglu(const __grid_constant__ Arguments arguments) {
  Pipeline<BFloat16, Producer, Epilogue>::run(arguments.problem, Epilogue{arguments});
}

}  // namespace

void run_sm80(const GroupedSwiglu& op, const Gpu& gpu) {
  launch(gpu, sm80_swiglu<ForwardProducer</*kTransposed=*/true, /*kGated=*/true>, Swiglu>, pipeline_grid(gpu),
         Arguments{.problem = problem_of(op.gemm), .scales = op.scales, .activated = op.activated});
}

void run_sm80(const GroupedSwigluGradient& op, const Gpu& gpu) {
  launch(gpu, sm80_swiglu<ForwardProducer</*kTransposed=*/false>, SwigluGradient>, pipeline_grid(gpu),
         Arguments{.problem = problem_of(op.gemm),
                   .scales = op.scales,
                   .activated = op.activated,
                   .pre_activation = op.pre_activation,
                   .grad_scales = op.grad_scales});
}

}  // namespace tigon
