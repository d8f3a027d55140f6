// The grouped products on any tensor cores from sm_80 on: 128 x 128 tiles, four warps of 64 x 64, and a
// cp.async pipeline small enough for every such GPU's shared memory.
#include <cuda_pipeline.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "core/access.h"
#include "kernels/matmul/problem.cuh"

namespace tigon {
namespace {

constexpr int kTile = 128;
constexpr int kDepth = 32;
constexpr int kStages = 4;
constexpr int kThreads = 128;
constexpr int kAtom = 16;
constexpr int kAtoms = 4;    // along each side of a warp's share
constexpr int kPadding = 8;  // elements after each staged row, against bank conflicts
constexpr int kPanel = kTile * (kDepth + kPadding);
constexpr int kSharedBytes = kStages * 2 * kPanel * 2;

using Element = uint16_t;
using Fragment = uint32_t[4];
using Sums = float[kAtoms][2 * kAtoms][4];

// One operand's part of each stage of a tile, laid out as it is in memory.
template <bool kKLast>
class Panel {
 public:
  // From (i, k) of a matrix that begins at `first_row`, with zeros from i_end and k_end on.
  __device__ Panel(const Matrix& matrix, int64_t first_row, int i, int i_end, int k, int k_end)
      : next_(matrix.at<Element>(first_row + (kKLast ? i : k) + row(), (kKLast ? k : i) + col())),
        stride_(matrix.stride),
        rows_left_((kKLast ? i_end - i : k_end - k) - row()),
        cols_left_((kKLast ? k_end - k : i_end - i) - col()) {}

  // Starts copying the next stage.
  __device__ __forceinline__ void fetch(Element* panel) {
    const uint32_t first = cute::cast_smem_ptr_to_uint(panel + row() * kStride + col());
#pragma unroll
    for (int down = 0; down < kRows; down += kPassRows) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(first + down * kStride * 2),
                   "l"(next_ + down * stride_), "r"(down < rows_left_ && cols_left_ > 0 ? 16 : 0));
    }
    next_ += kKLast ? kDepth : kDepth * stride_;
    (kKLast ? cols_left_ : rows_left_) -= kDepth;
  }

  // The 16 x 16 at (i, k), as its quarters at i, at i + 8, and then the same two at k + 8.
  static __device__ __forceinline__ void load(Fragment& to, const Element* panel, int i, int k) {
    const int lane = WarpTeam::lane();
    i += lane / 8 % 2 * 8;
    k += lane / 16 * 8;
    const Element* from = panel + (kKLast ? (i + lane % 8) * kStride + k : (k + lane % 8) * kStride + i);
    using Copy = std::conditional_t<kKLast, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
    Copy::copy(*reinterpret_cast<const cute::uint128_t*>(from), to[0], to[1], to[2], to[3]);
  }

 private:
  static constexpr int kRows = kKLast ? kTile : kDepth;
  static constexpr int kCols = kKLast ? kDepth : kTile;
  static constexpr int kStride = kCols + kPadding;
  static constexpr int kPassRows = kThreads * 8 / kCols;

  static __device__ int row() { return threadIdx.x * 8 / kCols; }
  static __device__ int col() { return threadIdx.x * 8 % kCols; }

  const Element* next_;
  int64_t stride_;
  int rows_left_;
  int cols_left_;
};

// A thread holds pairs of sums, so each strip of 16 rows passes through shared memory to leave in whole
// packs.
__device__ __forceinline__ void store(const Problem& problem, const Tile& tile, const Sums& sums, int warp_m,
                                      int warp_n, float* memory) {
  constexpr int kWidth = kAtoms * kAtom;
  constexpr int kStride = kWidth + kPadding;
  const int lane = WarpTeam::lane();
  const Matrix strip{memory + threadIdx.x / kWarpSize * kAtom * kStride, DType::f32, kAtom, kWidth, kStride};
#pragma unroll
  for (int i = 0; i < kAtoms; ++i) {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 4 * kAtoms; ++j) {
      const float* pair = sums[i][j / 2] + j % 2 * 2;
      float* to = strip.at<float>(j % 2 * 8 + lane / 4, j / 2 * 8 + lane % 4 * 2);
      *reinterpret_cast<float2*>(to) = {pair[0], pair[1]};
    }
    __syncwarp();
#pragma unroll 1
    for (int index = lane * 8; index < kAtom * kWidth; index += kWarpSize * 8) {
      const int row = tile.m + warp_m + i * kAtom + index / kWidth;
      const int col = tile.n + warp_n + index % kWidth;
      if (row >= tile.m_end || col >= problem.n) continue;
      finish<AlignedAccess>(problem, first_out_row(problem, tile) + row, col,
                            Access<float, 8>::load(strip, index / kWidth, index % kWidth));
    }
  }
}

template <class Mma, Form kForm>
__global__ void __launch_bounds__(kThreads, 2) portable_product(const __grid_constant__ Problem problem) {
  using PanelA = Panel<kForm != Form::at_b>;
  using PanelB = Panel<kForm == Form::a_bt>;
  extern __shared__ __align__(128) char memory[];
  const auto stage = [&](unsigned step) {
    return reinterpret_cast<Element*>(memory) + step % kStages * 2 * kPanel;
  };
  const int warp = threadIdx.x / kWarpSize;
  const int warp_m = warp / 2 * kAtoms * kAtom;
  const int warp_n = warp % 2 * kAtoms * kAtom;

  TileWalk<kTile, kTile> walk(problem);
  for (Tile tile; walk.next(tile);) {
    const int steps = (tile.k_end - tile.k + kDepth - 1) / kDepth;
    PanelA panel_a(problem.a, 0, tile.m, tile.m_end, tile.k, tile.k_end);
    PanelB panel_b(problem.b, first_b_row(problem, tile), tile.n, problem.n, tile.k, tile.k_end);
    const auto fetch = [&](int step) {
      if (step < steps) {
        panel_a.fetch(stage(step));
        panel_b.fetch(stage(step) + kPanel);
      }
      __pipeline_commit();
    };
    // Each half of a stage is read into registers while the half before it is multiplied.
    Fragment a[2][kAtoms];
    Fragment b[2][kAtoms];
    Sums sums = {};
    const auto load = [&](int step, int half) {
#pragma unroll
      for (int i = 0; i < kAtoms; ++i) {
        PanelA::load(a[half][i], stage(step), warp_m + i * kAtom, half * kAtom);
        PanelB::load(b[half][i], stage(step) + kPanel, warp_n + i * kAtom, half * kAtom);
      }
    };
    const auto multiply = [&](int half) {
#pragma unroll
      for (int index = 0; index < 2 * kAtoms * kAtoms; ++index) {
        const int i = index / (2 * kAtoms);
        const int j = index % (2 * kAtoms);
        const Fragment& x = a[half][i];
        const Fragment& y = b[half][j / 2];
        float(&s)[4] = sums[i][j];
        Mma::fma(s[0], s[1], s[2], s[3], x[0], x[1], x[2], x[3], y[j % 2], y[j % 2 + 2], s[0], s[1], s[2],
                 s[3]);
      }
    };
    const auto await_stage = [] {
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
    };

    __syncthreads();
    for (int step = 0; step < kStages - 1; ++step) fetch(step);
    await_stage();
    if (steps > 0) load(0, 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      load(step, 1);
      fetch(step + kStages - 1);
      multiply(0);
      await_stage();
      if (step + 1 < steps) load(step + 1, 0);
      multiply(1);
    }
    store(problem, tile, sums, warp_m, warp_n, reinterpret_cast<float*>(memory));
  }
}

template <class Mma>
auto kernel_for(Form form) {
  if (form == Form::a_bt) return portable_product<Mma, Form::a_bt>;
  return form == Form::a_b ? portable_product<Mma, Form::a_b> : portable_product<Mma, Form::at_b>;
}

}  // namespace

void run_portable(const Problem& problem, const Gpu& gpu) {
  const auto kernel = problem.a.dtype == DType::bf16
                          ? kernel_for<cute::SM80_16x8x16_F32BF16BF16F32_TN>(problem.form)
                          : kernel_for<cute::SM80_16x8x16_F32F16F16F32_TN>(problem.form);
  launch(gpu, kernel, {dim3(2 * gpu.multiprocessors), kThreads, kSharedBytes}, problem);
}

}  // namespace tigon
