// The grouped GEMMs for sm_80 and later that only store their result, or add to one.
#include "kernels/gemm/sm80/epilogue.cuh"

namespace tigon {
namespace {

using namespace sm80;

// A thread's part of `out`, counted from its first element. Its rows are 8 apart.
template <class T>
class ThreadResults {
 public:
  __device__ ThreadResults(const Problem& problem, const WarpTile& part, int col)
      : first_(problem.out.at<T>(first_out_row(problem, part.tile) + part.m() + part.thread_row(0),
                                 part.n() + col)),
        stride_(static_cast<int>(problem.out.stride)),
        rows_(part.tile.m_end - part.m() - part.thread_row(0)),
        cols_(problem.n - part.n() - col) {}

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

  __device__ __forceinline__ void run(Shared& /*shared*/, const WarpTile& part, const Sums& sums) const {
    if (!part.is_inside(problem)) return;
    if (problem.out.dtype == DType::f32) return store_wide(part.tile, sums);
    if (problem.out.dtype == DType::bf16) return store_narrow<BFloat16, __nv_bfloat162>(part.tile, sums);
    store_narrow<Half, __half2>(part.tile, sums);
  }

 private:
  // A load cannot be moved ahead of a store, so all loads come before the first. The rounded sums leave room
  // for them.
  template <class T, class Pair>
  __device__ __forceinline__ void store_narrow(const Tile& tile, const Sums& sums) const {
    constexpr int kTogether = 2;
    constexpr int kHalfCols = kWarpTile / 2;
    const WarpTile part{tile};
    const ThreadResults<T> results(problem, part, part.thread_col(0));
    Vector vectors[kThreadRows][2];
    const auto each_vector = [&](int first, int rows, const auto& body) {
#pragma unroll
      for (int i = 2 * first; i < 2 * (first + rows); ++i)
        body(i / 2, i % 2, results.at(i / 2, i % 2 * kHalfCols), results.has(i / 2, i % 2 * kHalfCols));
    };
    if (!problem.accumulate) {
#pragma unroll
      for (int first = 0; first < kThreadRows; first += kTogether) {
        round_rows<T, kTogether>(sums, first, vectors);
        each_vector(first, kTogether, [&](int row, int half, T* address, bool is_inside) {
          if (is_inside) store_whole(address, vectors[row][half]);
        });
      }
      return;
    }
    uint4 before[kThreadRows][2];
#pragma unroll
    for (int first = 0; first < kThreadRows; first += kTogether) {
      each_vector(first, kTogether, [&](int row, int half, T* address, bool is_inside) {
        before[row][half] = is_inside ? *reinterpret_cast<const uint4*>(address) : uint4{};
      });
      round_rows<T, kTogether>(sums, first, vectors);
    }
    each_vector(0, kThreadRows, [&](int row, int half, T* address, bool is_inside) {
      auto total = bit_cast<Pack<Pair, 4>>(before[row][half]);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.values[i] += bit_cast<Pair>(vectors[row][half].values[i]);
      if (is_inside) store_whole(address, total);
    });
  }

  // In fp32, four lanes' pairs already fill a sector, so they need no transpose.
  __device__ __forceinline__ void store_wide(const Tile& tile, const Sums& sums) const {
    constexpr int kAcross = 2 * kAtoms;
    constexpr int kTogether = 2 * kAcross;
    const WarpTile part{tile};
    const ThreadResults<float> results(problem, part, part.thread % 4 * 2);
    const auto address = [&](int i) {
      return reinterpret_cast<float2*>(results.at(i / kAcross, i % kAcross * 8));
    };
    const auto is_inside = [&](int i) { return results.has(i / kAcross, i % kAcross * 8); };
#pragma unroll
    for (int first = 0; first < kThreadRows * kAcross; first += kTogether) {
      float2 before[kTogether];
#pragma unroll
      for (int i = first; i < first + kTogether; ++i)
        before[i - first] = problem.accumulate && is_inside(i) ? *address(i) : float2{};
#pragma unroll
      for (int i = first; i < first + kTogether; ++i) {
        const float2 pair = pair_of(sums, i / kAcross, i % kAcross);
        if (is_inside(i)) *address(i) = {before[i - first].x + pair.x, before[i - first].y + pair.y};
      }
    }
  }
};

template <class T, class Producer>
__global__ void __launch_bounds__(kThreads, 1) sm80_gemm(const __grid_constant__ Problem problem) {
  Pipeline<T, Producer, Store>::run(problem, Store{problem});
}

template <class T>
auto kernel_for(Form form) {
  if (form == Form::at_b) return sm80_gemm<T, WgradProducer</*kGathersA=*/true>>;
  return form == Form::a_bt ? sm80_gemm<T, ForwardProducer<true>> : sm80_gemm<T, ForwardProducer<false>>;
}

}  // namespace

void run_sm80(const Problem& problem, const Gpu& gpu) {
  const auto kernel = problem.b_rows != nullptr ? sm80_gemm<BFloat16, WgradProducer</*kGathersA=*/false>>
                      : problem.a.dtype == DType::bf16 ? kernel_for<BFloat16>(problem.form)
                                                       : kernel_for<Half>(problem.form);
  launch(gpu, kernel, pipeline_grid(gpu), problem);
}

}  // namespace tigon
