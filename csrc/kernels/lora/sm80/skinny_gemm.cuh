// A split-K GEMM whose N is a LoRA rank. Its large operand x streams through a cp.async pipeline once, and
// is masked in registers. Each block writes its fp32 partial sums, which a second kernel reduces.
#pragma once

#include "kernels/dropout/mask.h"
#include "kernels/lora/lora.h"
#include "kernels/lora/sm80/tile.cuh"

namespace tigon::lora {

enum class Form {
  forward,  // mask(x) factor^T
  dgrad,    // x factor
  wgrad,    // mask(x)^T factor
  both,     // x^T factor and x dgrad_factor, for N up to 16
};

// Returns whether K runs over x's rows.
constexpr bool sums_rows(Form form) { return form == Form::wgrad || form == Form::both; }

struct SkinnyGemm {
  Matrix x;
  Matrix factor;
  int n;
  float dropout;
  const int32_t* seed;
  int m;
  int k;
  float* partials;  // [splits, M, N], or [splits, N, M] if `transposes`; null if they are not wanted
  bool transposes;
  int first_block;        // among those that take the same rows of x
  Matrix dgrad_factor;    // [M, N]
  float* dgrad_partials;  // [M tiles, K, N]; null if they are not wanted
};

// All the GEMMs' x have the same rows. Those vary slowest over the grid, so that GEMMs which share x find it
// in L2.
struct SkinnyGemms {
  SkinnyGemm gemms[kMaxLoraWgrads * kMaxLoraAdapters];
  int count;
  int blocks_across;
  int k_per_split;
  bool overlaps;  // see LoraDownWgrads
};

// A block's tile. Its warps divide M among them.
template <int kWarps, int kM, int kN, int kK, int kStages>
struct TileShape {
  static constexpr int warps = kWarps;
  static constexpr int threads = kWarps * kWarpSize;
  static constexpr int m = kM;
  static constexpr int n = kN;
  static constexpr int k = kK;
  static constexpr int stages = kStages;
};

template <int kN>
using SingleShape = TileShape<4, 128, kN, 64, 4>;
// In the form `both`, every M tile writes partial sums for all of x's rows, so there the tiles are wider.
using BothShape = TileShape<8, 512, kLoraSlice, 16, 5>;

// The dgrad half of Form::both. Each warp multiplies its own columns of a stage by its part of the factor,
// which stays in its registers. The block adds up the warps' results after the pipeline's next barrier.
template <class Shape>
class StageDgrad {
  static constexpr int kWarpCols = Shape::m / Shape::warps;
  static constexpr int kOutputs = Shape::k * Shape::n;

 public:
  struct Shared {
    float sums[2][Shape::warps][kOutputs];
  };

  __device__ __forceinline__ StageDgrad(const SkinnyGemm& gemm, Shared& shared, int first_m)
      : gemm_(gemm),
        shared_(shared),
        partials_(gemm.dgrad_partials + int64_t{first_m / Shape::m} * gemm.k * gemm.n) {
    const auto element = [&](int m, int n) -> uint32_t {
      return m < gemm.m && n < gemm.n ? gemm.dgrad_factor.at<BFloat16>(m, n)->bits : 0;
    };
#pragma unroll
    for (int i = 0; i < kWarpCols / 4; ++i) {
      const int m = first_m + warp_index() * kWarpCols + i / 2 * 8 + fragment_col();
      const int n = i % 2 * 8 + fragment_row();
      factor_[i % 2][i / 2] = element(m, n) | element(m + 1, n) << 16;
    }
  }

  template <class XTile>
  __device__ __forceinline__ void multiply(const XTile& x, int step) const {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < kWarpCols / kFragment; ++i) {
      uint32_t a[4];
      x.template load_a<false>(a, 0, warp_index() * kWarpCols + i * kFragment);
#pragma unroll
      for (int j = 0; j < 2; ++j) sm80::mma<BFloat16>(sums[j], a, factor_[j][2 * i], factor_[j][2 * i + 1]);
    }
    float4* to = reinterpret_cast<float4*>(shared_.sums[step % 2][warp_index()]) + WarpTeam::lane();
#pragma unroll
    for (int j = 0; j < 2; ++j) to[j * kWarpSize] = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
  }

  // Each thread adds up one output, and the outputs lie in the order of the accumulators.
  __device__ __forceinline__ void store(int step, int top) const {
    static_assert(kOutputs == Shape::warps * kWarpSize && Shape::n == kFragment);
    const int64_t row = top + threadIdx.x / 16 % 8 + threadIdx.x / 2 % 2 * 8;
    const int n = threadIdx.x / 128 * 8 + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
    float total = 0.0F;
#pragma unroll
    for (int warp = 0; warp < Shape::warps; ++warp) total += shared_.sums[step % 2][warp][threadIdx.x];
    if (gemm_.dgrad_partials != nullptr && row < gemm_.k && n < gemm_.n) partials_[row * gemm_.n + n] = total;
  }

 private:
  const SkinnyGemm& gemm_;
  Shared& shared_;
  float* partials_;
  uint32_t factor_[2][kWarpCols / 8];
};

struct NoDgrad {
  struct Shared {};
  __device__ NoDgrad(const SkinnyGemm& /*gemm*/, Shared& /*shared*/, int /*first_m*/) {}
};

// One block's work.
template <Form kForm, class Shape>
class SkinnyBlock {
  static constexpr int kTileM = Shape::m;
  static constexpr int kTileN = Shape::n;
  static constexpr int kTileK = Shape::k;
  static constexpr int kStages = Shape::stages;
  static constexpr int kFragmentsM = kTileM / Shape::warps / kFragment;
  static constexpr bool kTransposedX = sums_rows(kForm);
  static constexpr bool kTransposedFactor = kForm != Form::forward;
  using XTile = std::conditional_t<kTransposedX, Tile<kTileK, kTileM>, Tile<kTileM, kTileK>>;
  using FactorTile = std::conditional_t<kTransposedFactor, Tile<kTileK, kTileN>, Tile<kTileN, kTileK>>;
  using Dgrad = std::conditional_t<kForm == Form::both, StageDgrad<Shape>, NoDgrad>;

 public:
  struct Stage {
    char x[XTile::kBytes];
    char factor[FactorTile::kBytes];
    uint32_t mask_keys[kTileK];
  };
  struct Shared {
    Stage stages[kStages];
    typename Dgrad::Shared dgrad;
  };

  __device__ __forceinline__ SkinnyBlock(const SkinnyGemm& gemm, Shared& shared, int first_m, int first_n)
      : gemm_(gemm), shared_(shared), first_m_(first_m), first_n_(first_n) {}

  // Accumulates over [first_k, end_k).
  template <bool kMasked>
  __device__ __forceinline__ void accumulate(int first_k, int end_k) {
    const int32_t seed = kMasked ? *gemm_.seed : 0;
    const auto start_stage = [&](int step) {
      if (const int k = first_k + step * kTileK; k < end_k)
        load<kMasked>(shared_.stages[step % kStages], k, seed);
      sm80::commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) start_stage(step);

    const Dgrad dgrad(gemm_, shared_.dgrad, first_m_);
    uint32_t m_keys[2 * kFragmentsM];
#pragma unroll
    for (int i = 0; i < 2 * kFragmentsM; ++i)
      m_keys[i] = mask_key<kTransposedX>(seed, first_m_ + warp_m() + 8 * i + fragment_row());

    int step = 0;
#pragma unroll 1
    for (; first_k + step * kTileK < end_k; ++step) {
      sm80::wait_for_copies<kStages - 2>();
      __syncthreads();
      start_stage(step + kStages - 1);
      const Stage& stage = shared_.stages[step % kStages];
      multiply<kMasked>(stage, m_keys);
      if constexpr (kForm == Form::both) {
        dgrad.multiply(XTile::in(stage.x), step);
        if (step > 0) dgrad.store(step - 1, first_k + (step - 1) * kTileK);
      }
    }
    if constexpr (kForm == Form::both) {
      __syncthreads();
      dgrad.store(step - 1, first_k + (step - 1) * kTileK);
    }
  }

  __device__ __forceinline__ void store(int split) const {
    if (gemm_.partials == nullptr) return;
    const int64_t rows = gemm_.m;
    const int64_t cols = gemm_.n;
    float* partials = gemm_.partials + split * rows * cols;
#pragma unroll
    for (int i = 0; i < 2 * kFragmentsM; ++i) {
#pragma unroll
      for (int j = 0; j < kTileN / 8; ++j) {
        const int m = first_m_ + warp_m() + 8 * i + fragment_row();
        const int n = first_n_ + 8 * j + fragment_col();
        const float* pair = accumulators_.values[i / 2][j] + i % 2 * 2;
        if (m >= rows || n >= cols) continue;
        if (kForm == Form::wgrad && gemm_.transposes) {
          partials[n * rows + m] = pair[0];
          partials[(n + 1) * rows + m] = pair[1];
        } else {
          *reinterpret_cast<float2*>(partials + m * cols + n) = {pair[0], pair[1]};
        }
      }
    }
  }

 private:
  static __device__ int warp_m() { return warp_index() * kFragmentsM * kFragment; }

  template <bool kIsColumn>
  static __device__ uint32_t mask_key(int32_t seed, int index) {
    return kIsColumn ? DropoutMask::column_key(index) : DropoutMask::row_key(seed, index);
  }

  template <bool kMasked>
  __device__ __forceinline__ void load(Stage& stage, int k, int32_t seed) const {
    XTile::in(stage.x).template copy<Shape::threads>(gemm_.x, kTransposedX ? k : first_m_,
                                                     kTransposedX ? first_m_ : k);
    FactorTile::in(stage.factor)
        .template copy<Shape::threads>(gemm_.factor, kTransposedFactor ? k : first_n_,
                                       kTransposedFactor ? first_n_ : k);
    if (kMasked && threadIdx.x < kTileK)
      stage.mask_keys[threadIdx.x] = mask_key<!kTransposedX>(seed, k + threadIdx.x);
  }

  template <bool kMasked>
  __device__ __forceinline__ void multiply(const Stage& stage, const uint32_t* m_keys) {
    const DropoutMask mask(gemm_.dropout);
#pragma unroll
    for (int k = 0; k < kTileK; k += kFragment) {
      uint32_t a[kFragmentsM][4];
#pragma unroll
      for (int i = 0; i < kFragmentsM; ++i) {
        XTile::in(stage.x).template load_a<kTransposedX>(a[i], warp_m() + i * kFragment, k);
        if constexpr (kMasked) {
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const auto k_keys =
                *reinterpret_cast<const uint2*>(stage.mask_keys + k + j / 2 * 8 + fragment_col());
            a[i][j] = masked_pair(a[i][j], mask, m_keys[2 * i + j % 2], k_keys);
          }
        }
      }
      accumulators_.template add<kTransposedFactor>(a, FactorTile::in(stage.factor), 0, k);
    }
  }

  const SkinnyGemm& gemm_;
  Shared& shared_;
  int first_m_;
  int first_n_;
  Accumulators<kFragmentsM, kTileN / kFragment> accumulators_;
};

template <Form kForm, class Shape>
__global__ void __launch_bounds__(Shape::threads, 2)
    lora_skinny_gemm(const __grid_constant__ SkinnyGemms all) {
  using Block = SkinnyBlock<kForm, Shape>;
  extern __shared__ uint4 shared[];
  const int across = blockIdx.x % all.blocks_across;
  int which = 0;
  while (which + 1 < all.count && across >= all.gemms[which + 1].first_block) ++which;
  const SkinnyGemm& gemm = all.gemms[which];
  const int n_tiles = (gemm.n + Shape::n - 1) / Shape::n;
  const int row_part = blockIdx.x / all.blocks_across;
  const int column_part = (across - gemm.first_block) / n_tiles;
  const int split = sums_rows(kForm) ? row_part : column_part;
  const int first_k = split * all.k_per_split;
  const int end_k = smaller(first_k + all.k_per_split, gemm.k);

  Block block(gemm, *reinterpret_cast<typename Block::Shared*>(shared),
              (sums_rows(kForm) ? column_part : row_part) * Shape::m,
              (across - gemm.first_block) % n_tiles * Shape::n);
  if (!all.overlaps) wait_for_previous_kernel();
  if ((kForm == Form::forward || kForm == Form::wgrad) && gemm.dropout > 0) {
    block.template accumulate<true>(first_k, end_k);
  } else {
    block.template accumulate<false>(first_k, end_k);
  }
  block.store(split);
  // The next kernel waits only for this one, which therefore must not end before the one that it overlaps.
  if (all.overlaps && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

}  // namespace tigon::lora
