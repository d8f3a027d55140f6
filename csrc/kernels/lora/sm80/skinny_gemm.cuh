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

struct SkinnyGemm {
  Matrix x;
  Matrix factor;
  float dropout;
  const int32_t* seed;
  int m;
  int n;
  int k;
  float* partials;  // [splits, M, N], or [splits, N, M] if `transposes`; null if they are not wanted
  bool transposes;
  Matrix dgrad_factor;    // [M, N]
  float* dgrad_partials;  // [M tiles, K, N]; null if they are not wanted
};

// The GEMMs vary fastest over the grid, so that those which share x find it in L2.
struct SkinnyGemms {
  SkinnyGemm gemms[kMaxLoraAdapters];
  int count;
  int n_tiles;
  int k_per_split;
};

constexpr int kSkinnyWarps = 4;
constexpr int kSkinnyThreads = kSkinnyWarps * kWarpSize;
constexpr int kStages = 4;

// In the form `both`, every M tile writes partial sums for all of x's rows, so there the tiles are wider.
constexpr int tile_m(Form form) { return form == Form::both ? 256 : 128; }
constexpr int tile_k(Form form) { return form == Form::both ? 32 : 64; }

// The dgrad half of Form::both. A warp takes 16 of a stage's rows and 8 of the ranks, whose part of the
// factor stays in its registers.
class StageDgrad {
 public:
  static constexpr int kTileM = tile_m(Form::both);

  __device__ explicit StageDgrad(const SkinnyGemm& gemm) : gemm_(gemm) {}

  __device__ __forceinline__ void load_factor(int first_m) {
    const auto element = [&](int m) -> uint32_t {
      const int n = first_n() + fragment_row();
      return m < gemm_.m && n < gemm_.n ? gemm_.dgrad_factor.at<BFloat16>(m, n)->bits : 0;
    };
#pragma unroll
    for (int i = 0; i < kTileM / 8; ++i) {
      const int m = first_m + 8 * i + fragment_col();
      factor_[i] = element(m) | element(m + 1) << 16;
    }
    partials_ = gemm_.dgrad_partials + int64_t{first_m / kTileM} * gemm_.k * gemm_.n;
  }

  template <class XTile>
  __device__ __forceinline__ void compute(const XTile& x, int top) const {
    if (gemm_.dgrad_partials == nullptr || first_n() >= gemm_.n) return;
    const int first_row = warp_index() % 2 * kFragment;
    float accumulators[4] = {};
#pragma unroll
    for (int i = 0; i < kTileM / kFragment; ++i) {
      uint32_t a[4];
      x.template load_a<false>(a, first_row, i * kFragment);
      sm80::mma<BFloat16>(accumulators, a, factor_[2 * i], factor_[2 * i + 1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = top + first_row + 8 * half + fragment_row();
      if (row >= gemm_.k) return;
      *reinterpret_cast<float2*>(partials_ + row * gemm_.n + first_n() + fragment_col()) = {
          accumulators[2 * half], accumulators[2 * half + 1]};
    }
  }

 private:
  static __device__ int first_n() { return warp_index() / 2 * 8; }

  const SkinnyGemm& gemm_;
  uint32_t factor_[kTileM / 8];
  float* partials_;
};

// One block's work. Each warp takes a quarter of the M tile.
template <Form kForm, int kTileN>
class SkinnyBlock {
  static constexpr int kTileM = tile_m(kForm);
  static constexpr int kTileK = tile_k(kForm);
  static constexpr int kFragmentsM = kTileM / kSkinnyWarps / kFragment;
  static constexpr bool kTransposedX = kForm == Form::wgrad || kForm == Form::both;
  static constexpr bool kTransposedFactor = kForm != Form::forward;
  using XTile = std::conditional_t<kTransposedX, Tile<kTileK, kTileM>, Tile<kTileM, kTileK>>;
  using FactorTile = std::conditional_t<kTransposedFactor, Tile<kTileK, kTileN>, Tile<kTileN, kTileK>>;

 public:
  struct Stage {
    char x[XTile::kBytes];
    char factor[FactorTile::kBytes];
    uint32_t mask_keys[kTileK];
  };

  __device__ __forceinline__ SkinnyBlock(const SkinnyGemm& gemm, Stage* stages, int first_m, int first_n)
      : gemm_(gemm), stages_(stages), first_m_(first_m), first_n_(first_n) {}

  // Accumulates over [first_k, end_k).
  template <bool kMasked>
  __device__ __forceinline__ void accumulate(int first_k, int end_k) {
    const int32_t seed = kMasked ? *gemm_.seed : 0;
    const auto start_stage = [&](int step) {
      if (const int k = first_k + step * kTileK; k < end_k) load<kMasked>(stages_[step % kStages], k, seed);
      sm80::commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) start_stage(step);

    StageDgrad dgrad(gemm_);
    if constexpr (kForm == Form::both) dgrad.load_factor(first_m_);
    uint32_t m_keys[2 * kFragmentsM];
#pragma unroll
    for (int i = 0; i < 2 * kFragmentsM; ++i)
      m_keys[i] = mask_key<kTransposedX>(seed, first_m_ + warp_m() + 8 * i + fragment_row());

#pragma unroll 1
    for (int step = 0; first_k + step * kTileK < end_k; ++step) {
      sm80::wait_for_copies<kStages - 2>();
      __syncthreads();
      start_stage(step + kStages - 1);
      const Stage& stage = stages_[step % kStages];
      multiply<kMasked>(stage, m_keys);
      if constexpr (kForm == Form::both) dgrad.compute(XTile::in(stage.x), first_k + step * kTileK);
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
    XTile::in(stage.x).template copy<kSkinnyThreads>(gemm_.x, kTransposedX ? k : first_m_,
                                                     kTransposedX ? first_m_ : k);
    FactorTile::in(stage.factor)
        .template copy<kSkinnyThreads>(gemm_.factor, kTransposedFactor ? k : first_n_,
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
            if (!mask.keeps(m_keys[2 * i + j % 2], k_keys.x)) a[i][j] &= 0xffff0000U;
            if (!mask.keeps(m_keys[2 * i + j % 2], k_keys.y)) a[i][j] &= 0x0000ffffU;
          }
        }
      }
      accumulators_.template add<kTransposedFactor>(a, FactorTile::in(stage.factor), 0, k);
    }
  }

  const SkinnyGemm& gemm_;
  Stage* stages_;
  int first_m_;
  int first_n_;
  Accumulators<kFragmentsM, kTileN / kFragment> accumulators_;
};

template <Form kForm, int kTileN>
__global__ void __launch_bounds__(kSkinnyThreads, 2)
    lora_skinny_gemm(const __grid_constant__ SkinnyGemms all) {
  using Block = SkinnyBlock<kForm, kTileN>;
  extern __shared__ uint4 shared[];
  wait_for_previous_kernel();
  const SkinnyGemm& gemm = all.gemms[blockIdx.x % all.count];
  const int first_n = blockIdx.x / all.count % all.n_tiles * kTileN;
  const int first_m = blockIdx.x / all.count / all.n_tiles * tile_m(kForm);
  const int first_k = blockIdx.y * all.k_per_split;
  if (first_m >= gemm.m || first_n >= gemm.n || first_k >= gemm.k) return;
  const int end_k = smaller(first_k + all.k_per_split, gemm.k);

  Block block(gemm, reinterpret_cast<typename Block::Stage*>(shared), first_m, first_n);
  if ((kForm == Form::forward || kForm == Form::wgrad) && gemm.dropout > 0) {
    block.template accumulate<true>(first_k, end_k);
  } else {
    block.template accumulate<false>(first_k, end_k);
  }
  block.store(blockIdx.y);
}

}  // namespace tigon::lora
