// The grouped products on any tensor cores from sm_80 on: 128 x 128 tiles, four warps of 64 x 64, and a
// cp.async pipeline small enough for every such GPU's shared memory.
#include <cuda_pipeline.h>
#include <mma.h>

#include "core/access.h"
#include "kernels/matmul/problem.cuh"

namespace tigon {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int kTile = 128;
constexpr int kDepth = 32;
constexpr int kStages = 4;
constexpr int kThreads = 128;
constexpr int kAtom = 16;
constexpr int kAtoms = 4;    // along each side of a warp's share
constexpr int kPadding = 8;  // elements after each staged row, against bank conflicts
constexpr int kPanel = kTile * (kDepth + kPadding);
constexpr int kSharedBytes = kStages * 2 * kPanel * 2;

// One operand's part of a stage, laid out as it is in memory.
template <class T, bool kKLast>
struct Panel {
  static constexpr int rows = kKLast ? kTile : kDepth;
  static constexpr int cols = kKLast ? kDepth : kTile;
  static constexpr int stride = cols + kPadding;

  // Starts copying from (i, k) of a matrix that begins at `first_row`, with zeros from i_end and k_end on.
  static __device__ void fetch(T* panel, const Matrix& matrix, int64_t first_row, int i, int i_end, int k,
                               int k_end) {
    const Matrix source = kKLast ? matrix.block(first_row + i, k, i_end - i, k_end - k)
                                 : matrix.block(first_row + k, i, k_end - k, i_end - i);
#pragma unroll
    for (int pass = 0; pass < rows * cols / 8 / kThreads; ++pass) {
      const int index = (pass * kThreads + threadIdx.x) * 8;
      const int row = index / cols;
      const int col = index % cols;
      const bool inside = row < source.rows && col < source.cols;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       static_cast<uint32_t>(__cvta_generic_to_shared(panel + row * stride + col))),
                   "l"(inside ? source.at<T>(row, col) : matrix.data), "r"(inside ? 16 : 0));
    }
  }

  static __device__ const T* atom(const T* panel, int i, int k) {
    return panel + (kKLast ? i * stride + k : k * stride + i);
  }
};

template <class T, Form kForm>
__global__ void __launch_bounds__(kThreads, 2) portable_product(const __grid_constant__ Problem problem) {
  using PanelA = Panel<T, kForm != Form::at_b>;
  using PanelB = Panel<T, kForm == Form::a_bt>;
  using LayoutA = std::conditional_t<kForm == Form::at_b, wmma::col_major, wmma::row_major>;
  using LayoutB = std::conditional_t<kForm == Form::a_bt, wmma::col_major, wmma::row_major>;
  extern __shared__ __align__(128) char memory[];
  const auto stage = [&](int step) { return reinterpret_cast<T*>(memory) + step % kStages * 2 * kPanel; };
  const int warp = threadIdx.x / kWarpSize;
  const int warp_m = warp / 2 * kAtoms * kAtom;
  const int warp_n = warp % 2 * kAtoms * kAtom;

  TileWalk<kTile, kTile> walk(problem);
  for (Tile tile; walk.next(tile);) {
    const int steps = (tile.k_end - tile.k + kDepth - 1) / kDepth;
    const auto fetch = [&](int step) {
      if (step < steps) {
        const int k = tile.k + step * kDepth;
        PanelA::fetch(stage(step), problem.a, 0, tile.m, tile.m_end, k, tile.k_end);
        PanelB::fetch(stage(step) + kPanel, problem.b, first_b_row(problem, tile), tile.n, problem.n, k,
                      tile.k_end);
      }
      __pipeline_commit();
    };
    wmma::fragment<wmma::accumulator, kAtom, kAtom, kAtom, float> sums[kAtoms * kAtoms];
#pragma unroll
    for (auto& sum : sums) wmma::fill_fragment(sum, 0.0F);

    __syncthreads();
    for (int step = 0; step < kStages - 1; ++step) fetch(step);
    for (int step = 0; step < steps; ++step) {
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
      fetch(step + kStages - 1);
#pragma unroll
      for (int k = 0; k < kDepth; k += kAtom) {
        wmma::fragment<wmma::matrix_a, kAtom, kAtom, kAtom, T, LayoutA> a[kAtoms];
        wmma::fragment<wmma::matrix_b, kAtom, kAtom, kAtom, T, LayoutB> b[kAtoms];
#pragma unroll
        for (int i = 0; i < kAtoms; ++i) {
          wmma::load_matrix_sync(a[i], PanelA::atom(stage(step), warp_m + i * kAtom, k), PanelA::stride);
          wmma::load_matrix_sync(b[i], PanelB::atom(stage(step) + kPanel, warp_n + i * kAtom, k),
                                 PanelB::stride);
        }
#pragma unroll
        for (int i = 0; i < kAtoms * kAtoms; ++i)
          wmma::mma_sync(sums[i], a[i / kAtoms], b[i % kAtoms], sums[i]);
      }
    }
    __syncthreads();

    // A fragment's layout is private, so each strip of 16 rows passes through shared memory.
    constexpr int kStripWidth = kAtoms * kAtom;
    constexpr int kStripStride = kStripWidth + 4;
    const Matrix strip{reinterpret_cast<float*>(memory) + warp * kAtom * kStripStride, DType::f32, kAtom,
                       kStripWidth, kStripStride};
#pragma unroll
    for (int i = 0; i < kAtoms; ++i) {
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kAtoms; ++j) {
        wmma::store_matrix_sync(strip.at<float>(0, j * kAtom), sums[i * kAtoms + j], kStripStride,
                                wmma::mem_row_major);
      }
      __syncwarp();
#pragma unroll 1
      for (int index = WarpTeam::lane() * 8; index < kAtom * kStripWidth; index += kWarpSize * 8) {
        const int row = tile.m + warp_m + i * kAtom + index / kStripWidth;
        const int col = tile.n + warp_n + index % kStripWidth;
        if (row >= tile.m_end || col >= problem.n) continue;
        finish<AlignedAccess>(problem, first_out_row(problem, tile) + row, col,
                              Access<float, 8>::load(strip, index / kStripWidth, index % kStripWidth));
      }
    }
  }
}

template <class T>
auto kernel_for(Form form) {
  if (form == Form::a_bt) return portable_product<T, Form::a_bt>;
  return form == Form::a_b ? portable_product<T, Form::a_b> : portable_product<T, Form::at_b>;
}

}  // namespace

void run_portable(const Problem& problem, const Gpu& gpu) {
  const auto kernel = problem.a.dtype == DType::bf16 ? kernel_for<__nv_bfloat16>(problem.form)
                                                     : kernel_for<__half>(problem.form);
  launch(gpu, kernel, {dim3(2 * gpu.multiprocessors), kThreads, kSharedBytes}, problem);
}

}  // namespace tigon
