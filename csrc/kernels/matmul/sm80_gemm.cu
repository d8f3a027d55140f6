// The grouped GEMMs for sm_80 and later that only store their result, or add to one.
#include "kernels/matmul/sm80_epilogue.cuh"

namespace tigon {
namespace {

using namespace sm80;

// A thread's part of `out`, counted from its first element. Its rows are 8 apart.
template <class T>
class ThreadResults {
 public:
  __device__ ThreadResults(const Matrix& out, int row, int col)
      : first_(out.at<T>(row, col)),
        stride_(static_cast<int>(out.stride)),
        rows_(static_cast<int>(out.rows) - row),
        cols_(static_cast<int>(out.cols) - col) {}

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
      prefetch_tile(problem.out, first_out_row(problem, tile) + tile.m, tile.m_end - tile.m, tile.n,
                    problem.n);
  }

  __device__ __forceinline__ void run(Shared& /*shared*/, const WarpTile& part, const Sums& sums) const {
    if (!part.is_inside(problem)) return;
    const Matrix out = problem.out.block(first_out_row(problem, part.tile) + part.m(), part.n(),
                                         part.tile.m_end - part.m(), problem.n - part.n());
    if (out.dtype == DType::bf16) return store_narrow<BFloat16, __nv_bfloat162>(out, part, sums);
    if (out.dtype == DType::f16) return store_narrow<Half, __half2>(out, part, sums);
    store_wide(out, part, sums);
  }

 private:
  // A load cannot be moved ahead of a store, so loads are issued kAhead pieces early by hand.
  template <int kPieces, int kAhead, class Load, class Finish>
  static __device__ __forceinline__ void add_pieces(const Load& load, const Finish& finish) {
    decltype(load(0)) before[kPieces];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) before[i] = load(i);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      finish(i, before[i]);
      // A finished piece frees the registers for two more.
#pragma unroll
      for (int next = kAhead + 2 * i; next < smaller(kAhead + 2 * i + 2, kPieces); ++next)
        before[next] = load(next);
    }
  }

  template <class T, class Pair>
  __device__ __forceinline__ void store_narrow(const Matrix& out, const WarpTile& part,
                                               const Sums& sums) const {
    constexpr int kVectors = 2 * kThreadRows;
    const ThreadResults<T> results(out, part.thread_row(0), part.thread_col(0));
    const auto address = [&](int i) { return results.at(i / 2, i % 2 * kWarpTile / 2); };
    const auto is_inside = [&](int i) { return results.has(i / 2, i % 2 * kWarpTile / 2); };
    if (!problem.accumulate) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const Vector vector = vector_of<T>(sums, i / 2, i % 2);
        if (is_inside(i)) store_whole(address(i), vector);
      }
      return;
    }
    add_pieces<kVectors, 8>(
        [&](int i) { return is_inside(i) ? *reinterpret_cast<const uint4*>(address(i)) : uint4{}; },
        [&](int i, const uint4& before) {
          const Vector vector = vector_of<T>(sums, i / 2, i % 2);
          auto total = same_bits<Pack<Pair, 4>>(before);
#pragma unroll
          for (int j = 0; j < 4; ++j) total.values[j] += same_bits<Pair>(vector.values[j]);
          if (is_inside(i)) store_whole(address(i), total);
        });
  }

  // In fp32, four lanes' pairs already fill a sector, so they need no transpose.
  __device__ __forceinline__ void store_wide(const Matrix& out, const WarpTile& part,
                                             const Sums& sums) const {
    constexpr int kAcross = 2 * kAtoms;
    const ThreadResults<float> results(out, part.thread_row(0), part.thread % 4 * 2);
    const auto address = [&](int i) {
      return reinterpret_cast<float2*>(results.at(i / kAcross, i % kAcross * 8));
    };
    const auto is_inside = [&](int i) { return results.has(i / kAcross, i % kAcross * 8); };
    add_pieces<kThreadRows * kAcross, 2 * kAcross>(
        [&](int i) { return problem.accumulate && is_inside(i) ? *address(i) : float2{}; },
        [&](int i, const float2& before) {
          const float2 pair = pair_of(sums, i / kAcross, i % kAcross);
          if (is_inside(i)) *address(i) = {before.x + pair.x, before.y + pair.y};
        });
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
