// The grouped GEMMs for sm_80 and later whose epilogue only stores the result, or accumulates it into `out`.
#include "kernels/gemm/sm80/epilogue.cuh"

namespace tigon {
namespace {

using namespace sm80;

// A thread's part of `out`, indexed from its first element. Its rows are 8 apart.
template <class T>
class ThreadOutput {
 public:
  __device__ ThreadOutput(const Problem& problem, const WarpTile& warp_tile, int col)
      : first_(problem.out.at<T>(
            first_out_row(problem, warp_tile.tile) + warp_tile.m() + warp_tile.thread_row(0),
            warp_tile.n() + col)),
        stride_(static_cast<int>(problem.out.stride)),
        rows_(warp_tile.tile.m_end - warp_tile.m() - warp_tile.thread_row(0)),
        cols_(problem.n - warp_tile.n() - col) {}

  __device__ bool has(int row, int col) const { return 8 * row < rows_ && col < cols_; }
  __device__ T* at(int row, int col) const { return first_ + int64_t{8 * row} * stride_ + col; }

 private:
  T* first_;
  int stride_;
  int rows_;
  int cols_;
};

struct Store {
  struct Shared {};
  const Problem& problem;

  __device__ __forceinline__ void prefetch(const Tile& tile) const {
    if (problem.accumulate)
      prefetch_tile(problem.out, static_cast<int>(first_out_row(problem, tile)) + tile.m, tile.m_end - tile.m,
                    tile.n, problem.n);
  }

  __device__ __forceinline__ void run(Shared& /*shared*/, const WarpTile& warp_tile,
                                      const Accumulators& acc) const {
    if (!warp_tile.is_inside(problem)) return;
    if (problem.out.dtype == DType::f32) return store_fp32(warp_tile.tile, acc);
    if (problem.out.dtype == DType::bf16) return store_16bit<BFloat16, __nv_bfloat162>(warp_tile.tile, acc);
    store_16bit<Half, __half2>(warp_tile.tile, acc);
  }

 private:
  // The compiler cannot move a load ahead of a store, so all loads come before the first store. Rounding the
  // accumulators frees the registers for them.
  template <class T, class Pair>
  __device__ __forceinline__ void store_16bit(const Tile& tile, const Accumulators& acc) const {
    constexpr int kBatch = 2;
    constexpr int kHalfCols = kWarpTile / 2;
    const WarpTile warp_tile{tile};
    const ThreadOutput<T> output(problem, warp_tile, warp_tile.thread_col(0));
    Vector vectors[kThreadRows][2];
    const auto each_vector = [&](int first, int rows, const auto& body) {
#pragma unroll
      for (int i = 2 * first; i < 2 * (first + rows); ++i)
        body(i / 2, i % 2, output.at(i / 2, i % 2 * kHalfCols), output.has(i / 2, i % 2 * kHalfCols));
    };
    if (!problem.accumulate) {
#pragma unroll
      for (int first = 0; first < kThreadRows; first += kBatch) {
        round_rows<T, kBatch>(acc, first, vectors);
        each_vector(first, kBatch, [&](int row, int half, T* address, bool is_inside) {
          if (is_inside) store_vectorized(address, vectors[row][half]);
        });
      }
      return;
    }
    uint4 previous[kThreadRows][2];
#pragma unroll
    for (int first = 0; first < kThreadRows; first += kBatch) {
      each_vector(first, kBatch, [&](int row, int half, T* address, bool is_inside) {
        previous[row][half] = is_inside ? *reinterpret_cast<const uint4*>(address) : uint4{};
      });
      round_rows<T, kBatch>(acc, first, vectors);
    }
    each_vector(0, kThreadRows, [&](int row, int half, T* address, bool is_inside) {
      auto total = bit_cast<Pack<Pair, 4>>(previous[row][half]);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.values[i] += bit_cast<Pair>(vectors[row][half].values[i]);
      if (is_inside) store_vectorized(address, total);
    });
  }

  // In fp32, the pairs of four lanes already fill a memory sector, so they need no transpose.
  __device__ __forceinline__ void store_fp32(const Tile& tile, const Accumulators& acc) const {
    constexpr int kPairsPerRow = 2 * kAtoms;
    constexpr int kBatch = 2 * kPairsPerRow;
    const WarpTile warp_tile{tile};
    const ThreadOutput<float> output(problem, warp_tile, warp_tile.thread % 4 * 2);
    const auto address = [&](int i) {
      return reinterpret_cast<float2*>(output.at(i / kPairsPerRow, i % kPairsPerRow * 8));
    };
    const auto is_inside = [&](int i) { return output.has(i / kPairsPerRow, i % kPairsPerRow * 8); };
#pragma unroll
    for (int first = 0; first < kThreadRows * kPairsPerRow; first += kBatch) {
      float2 previous[kBatch];
#pragma unroll
      for (int i = first; i < first + kBatch; ++i)
        previous[i - first] = problem.accumulate && is_inside(i) ? *address(i) : float2{};
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const float2 pair = pair_of(acc, i / kPairsPerRow, i % kPairsPerRow);
        if (is_inside(i)) *address(i) = {previous[i - first].x + pair.x, previous[i - first].y + pair.y};
      }
    }
  }
};

template <class T, class Producer>
__global__ void __launch_bounds__(kThreads, 1) sm80_gemm(const __grid_constant__ Problem problem) {
  Pipeline<T, Producer, Store>::run(problem, Store{problem});
}

template <class T>
auto kernel_for(GemmLayout layout) {
  if (layout == GemmLayout::at_b) return sm80_gemm<T, WgradProducer</*kGathersA=*/true>>;
  return layout == GemmLayout::a_bt ? sm80_gemm<T, ForwardProducer<true>>
                                    : sm80_gemm<T, ForwardProducer<false>>;
}

}  // namespace

void run_sm80(const Problem& problem, const Gpu& gpu) {
  const auto kernel = problem.b_rows != nullptr ? sm80_gemm<BFloat16, WgradProducer</*kGathersA=*/false>>
                      : problem.a.dtype == DType::bf16 ? kernel_for<BFloat16>(problem.layout)
                                                       : kernel_for<Half>(problem.layout);
  launch(gpu, kernel, pipeline_grid(gpu), problem);
}

}  // namespace tigon
