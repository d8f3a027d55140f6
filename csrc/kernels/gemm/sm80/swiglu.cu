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

// Rows past the group's end read its last row, so that no load needs a branch.
__device__ int clamped_row(const WarpTile& part, int row) {
  return smaller(part.m() + part.thread_row(row), part.tile.m_end - 1);
}

struct Swiglu {
  struct Shared {};
  const Arguments& arguments;

  __device__ void prefetch(const Tile& /*tile*/) const {}

  __device__ __forceinline__ void run(Shared& /*shared*/, const WarpTile& part, const Sums& sums) const {
    const Tile& tile = part.tile;
    const Problem& problem = arguments.problem;
    if (!part.is_inside(problem)) return;
    const int col = part.n() / 2 + part.thread_col(0);
    float scales[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      scales[row] = __ldg(arguments.scales + clamped_row(part, row));
    Vector vectors[kThreadRows][2];  // of gate and up
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      if (row % 2 == 0) round_rows<BFloat16, 2>(sums, row, vectors);
      const int slot = part.m() + part.thread_row(row);
      if (slot >= tile.m_end || !problem.out.present()) continue;
      store_whole(problem.out.at<BFloat16>(slot, col), vectors[row][0]);
      store_whole(problem.out.at<BFloat16>(slot, problem.n / 2 + col), vectors[row][1]);
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const auto y =
          activate<Activation::swiglu>(widened(vectors[row][0]), widened(vectors[row][1]), scales[row]);
      const int slot = part.m() + part.thread_row(row);
      if (slot < tile.m_end) TunedAccess::store(arguments.activated, slot, col, y);
    }
  }
};

struct SwigluGradient {
  // Each warp's share of the routing weights' gradient.
  struct Shared {
    float shares[kWarpsAcross][kTileM];
  };
  const Arguments& arguments;

  __device__ __forceinline__ void prefetch(const Tile& tile) const {
    const int width = arguments.problem.n;
#pragma unroll 1
    for (int first = 0; first <= width; first += width)
      prefetch_tile(arguments.pre_activation, tile.m, tile.m_end - tile.m, first + tile.n, first + width);
  }

  __device__ __forceinline__ void run(Shared& shared, const WarpTile& part, const Sums& sums) const {
    const Tile& tile = part.tile;
    if (part.is_inside(arguments.problem)) differentiate(shared, part, sums);
    __syncthreads();
    const int row = part.thread;
    if (row >= smaller(kTileM, tile.m_end - tile.m)) return;
    float total = 0.0F;
#pragma unroll
    for (int warp = 0; warp < kWarpsAcross; ++warp)
      total += tile.n + warp * kWarpTile < arguments.problem.n ? shared.shares[warp][row] : 0.0F;
    *arguments.grad_scales.at<float>(tile.n / kTileN, tile.m + row) = total;
  }

 private:
  struct RowInputs {
    Vector gates[2];
    Vector ups[2];
    float scale;
  };

  __device__ __forceinline__ RowInputs load_row(const WarpTile& part, int row) const {
    const int slot = clamped_row(part, row);
    const auto load = [&](int col) {
      return bit_cast<Vector>(
          __ldg(reinterpret_cast<const uint4*>(arguments.pre_activation.at<BFloat16>(slot, part.n() + col))));
    };
    const int width = arguments.problem.n;
    return {{load(part.thread_col(0)), load(part.thread_col(1))},
            {load(width + part.thread_col(0)), load(width + part.thread_col(1))},
            __ldg(arguments.scales + slot)};
  }

  __device__ __forceinline__ void differentiate(Shared& shared, const WarpTile& part,
                                                const Sums& sums) const {
    // Rounding the sums frees the registers for the inputs of more rows.
    constexpr int kRowsAhead = 4;
    const Problem& problem = arguments.problem;
    RowInputs inputs[kThreadRows];
    Vector grads[kThreadRows][2];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      if (row < kRowsAhead) inputs[row] = load_row(part, row);
      if (row % 2 == 1) round_rows<BFloat16, 2>(sums, row - 1, grads);
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int slot = part.m() + part.thread_row(row);
      float share = 0.0F;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto result = activation_gradients<Activation::swiglu>(
            widened(inputs[row].gates[half]), widened(inputs[row].ups[half]), widened(grads[row][half]),
            inputs[row].scale);
        share += result.grad_scale;
        if (slot >= part.tile.m_end) continue;
        const int col = part.n() + part.thread_col(half);
        TunedAccess::store(problem.out, slot, col, result.grad_x);
        TunedAccess::store(problem.out, slot, problem.n + col, result.grad_up);
        if (arguments.activated.present()) TunedAccess::store(arguments.activated, slot, col, result.y);
      }
      if (row + kRowsAhead < kThreadRows) inputs[row + kRowsAhead] = load_row(part, row + kRowsAhead);
      share = WarpTeam::sum(share, 4);
      if (part.thread % 4 == 0) shared.shares[part.across(part.thread)][slot - part.tile.m] = share;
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
