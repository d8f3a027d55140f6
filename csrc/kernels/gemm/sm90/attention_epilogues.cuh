// The epilogues of the two GEMMs that surround attention. Each replaces a memory-bound pass over all heads.
// A thread's accumulators hold both elements of a RoPE pair, and four adjacent lanes hold a whole row of a
// head.
#pragma once

#include "core/access.h"
#include "kernels/gemm/fused.h"
#include "kernels/gemm/sm90/epilogues.cuh"
#include "kernels/rotary/arithmetic.cuh"

namespace tigon::sm90 {

struct FusedResults : Results {
  AttentionPass pass;

  static FusedResults of(const FusedGemm& op, int64_t width) {
    const auto& [rotate, preprocess] = op.attention;
    if (!op.attention.rotates())
      return {Results::of(op.out, op.activated, op.attention.preprocesses() ? preprocess.out : op.aux, width),
              op.attention};
    return {Results::of(op.out, rotate.out.present() ? rotate.out : op.out, rotate.rotation.table, width),
            op.attention};
  }
};

// The epilogues below must be given FusedResults.
struct AttentionStrip : RoundedStrip {
  __device__ const AttentionPass& pass() const { return static_cast<const FusedResults&>(results).pass; }

  __device__ __forceinline__ void begin(StagingBuffer&, const float (&acc)[kAccumulators], TileCoord origin) {
    round_from(acc, origin);
  }
};

// Computes out = acc, and activated = its heads of q and k after RotateForward. `aux` is the table of angles,
// which passes through the staging buffer 32 pairs at a time. A strip lies within one of q, k and v.
template <int kHeadDim>
struct RotaryEpilogue : AttentionStrip {
  static constexpr int kHeads = kTileN / kHeadDim;
  static constexpr int kHeadPairs = kHeadDim / 4;
  static constexpr int kAngles = kBoxRowBytes / sizeof(float);  // in one fetch
  static constexpr int kPieceAngles = kHeadDim / 8;
  static constexpr int kPiecesPerFetch = 1 + kAngles / kPieceAngles;
  static constexpr int kRotationPieces = kHeadDim / 2 / kAngles * kPiecesPerFetch;
  static constexpr int kPieces = 2 * kChunks + kRotationPieces;

  float rstd[kHeads][2];

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging) {
    if (!has(0)) return;
    const bool rotates = coord.col < pass().rotate.rotation.qk.cols;
    if constexpr (kPiece < kChunks) {
      if (has(kPiece) && (!rotates || pass().rotate.out.present()))
        staging.store_packed(results.out, at(kPiece), pairs + kPiece * kPairs);
      if constexpr (kPiece < kHeads) {
        if (rotates) compute_rstd<kPiece>();
      }
    } else if (rotates) {
      constexpr int kStep = kPiece - kChunks;
      constexpr int kFetched = kStep / kPiecesPerFetch * kAngles;
      if constexpr (kStep >= kRotationPieces) {
        constexpr int kChunk = kStep - kRotationPieces;
        if (has(kChunk)) staging.store_packed(results.activated, at(kChunk), pairs + kChunk * kPairs);
      } else if constexpr (kStep % kPiecesPerFetch == 0) {
        staging.refetch<2>(results.aux, {kFetched, coord.row}, kHeadDim / 2);
      } else {
        if (kStep % kPiecesPerFetch == 1) staging.wait_for_fetch();
        rotate<kFetched + (kStep % kPiecesPerFetch - 1) * kPieceAngles>(staging);
      }
    }
  }

 private:
  template <int kHead>
  __device__ __forceinline__ void compute_rstd() {
    rstd[kHead][0] = rstd[kHead][1] = 1.0F;
    if (!pass().rotate.rotation.q_weight.present()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = WarpTeam::sum(squares<1>(pairs + kHead * kHeadPairs + half), 4);
      rstd[kHead][half] = inverse_sqrt(sum / kHeadDim + pass().rotate.rotation.eps);
    }
  }

  // Sums the squares in one row of a head, over every kStride-th group of 8 pairs, in the order of
  // rotary/arithmetic.cuh.
  template <int kStride>
  static __device__ __forceinline__ float squares(const uint32_t* a) {
    if constexpr (kStride < kHeadDim / 16) {
      return squares<2 * kStride>(a) + squares<2 * kStride>(a + 2 * kStride);
    } else {
      const uint32_t* b = a + kHeadPairs / 2;
      return sum_of_squares(widen(a, 0), widen(a, 1), widen(b, 0), widen(b, 1));
    }
  }

  // Rotates kPieceAngles pairs of every head, from pair kFirst on.
  template <int kFirst>
  __device__ __forceinline__ void rotate(StagingBuffer& staging) {
    constexpr uint32_t kOnes = 0x3f803f80;
    const Rotation& rotation = pass().rotate.rotation;
    const int lane = WarpTeam::lane();
    const bool is_query = coord.col < static_cast<int>(rotation.q_heads) * kHeadDim;
    const auto* weights =
        static_cast<const uint32_t*>(is_query ? rotation.q_weight.data : rotation.k_weight.data);
#pragma unroll
    for (int col = kFirst; col < kFirst + kPieceAngles; col += 8) {
      const uint32_t weight_a = weights != nullptr ? __ldg(weights + col / 2 + lane % 4) : kOnes;
      const uint32_t weight_b = weights != nullptr ? __ldg(weights + kHeadPairs + col / 2 + lane % 4) : kOnes;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto angles = [&](int box) {
          return *reinterpret_cast<const Pack<float, 2>*>(swizzled(
              staging.box(box), lane / 4 + 8 * half, (col % kAngles + lane % 4 * 2) * sizeof(float)));
        };
        const Pack<float, 2> cosine = angles(0);
        const Pack<float, 2> sine = angles(1);
#pragma unroll
        for (int head = 0; head < kHeads; ++head) {
          uint32_t& pair_a = pairs[head * kHeadPairs + col / 4 + half];
          uint32_t& pair_b = pairs[head * kHeadPairs + kHeadPairs / 2 + col / 4 + half];
          float2 out[2];
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const float a = widen(&pair_a, i) * rstd[head][half] * widen(&weight_a, i);
            const float b = widen(&pair_b, i) * rstd[head][half] * widen(&weight_b, i);
            out[i] = rotate_pair(a, b, cosine.values[i], sine.values[i]);
          }
          pair_a = narrow_pair(out[0].x, out[1].x);
          pair_b = narrow_pair(out[0].y, out[1].y);
        }
      }
    }
  }
};

// Computes out = acc, which is the gradient of attention's output `aux`, and runs AttentionPreprocess on it.
// A head is one chunk or two.
struct PreprocessEpilogue : AttentionStrip {
  static constexpr int kPieces = kWarpRows;  // Each also zeroes one row.

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging) {
    if (!has(0)) return;
    constexpr int kChunk = kPiece / 8 * 2;
    if (has(kChunk)) {
      if constexpr (kPiece % 8 == 0) staging.fetch<2>(results.aux, at(kChunk), kBox);
      if constexpr (kPiece % 8 == 3) store_deltas<kChunk>(staging);
      if constexpr (kPiece % 8 == 4 || kPiece % 8 == 5)
        staging.store_packed(results.out, at(kChunk + kPiece % 2), pairs + (kChunk + kPiece % 2) * kPairs);
    }
    zero_row(coord.row + kPiece);
  }

 private:
  // Zeroes the strip's columns in one row of the accumulators, and again wherever they go on past `out`.
  __device__ __forceinline__ void zero_row(int row) const {
    const int end =
        row < pass().preprocess.out.rows ? static_cast<int>(pass().preprocess.accumulators.cols) : 0;
#pragma unroll 1
    for (int col = coord.col + 4 * WarpTeam::lane(); col < end; col += results.width) {
      Access<float, 4>::store(pass().preprocess.accumulators, row, col, {});
      if (has(2) && col + 2 * kBox < end)
        Access<float, 4>::store(pass().preprocess.accumulators, row, col + 2 * kBox, {});
    }
  }

  template <int kChunk>
  __device__ __forceinline__ void store_deltas(StagingBuffer& staging) {
    staging.wait_for_fetch();
    float dots[2][2] = {};  // [chunk][half]
#pragma unroll
    for (int col = 0; col < 2 * kBox; col += 16) {
      uint32_t out[4];
      ldmatrix_x4(staging.box(col / kBox), col % kBox, out);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        dots[col / kBox][i / 2 % 2] += widen(out, i) * widen(pairs + kChunk * kPairs + col / 4, i);
    }
    // Each of a row's four lanes stores one of the sums.
    const int lane = WarpTeam::lane();
    const bool spans_both = pass().preprocess.head_dim > kBox;
    float delta = 0.0F;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = WarpTeam::sum(dots[i / 2][i % 2] + (spans_both ? dots[1][i % 2] : 0.0F), 4);
      delta = lane % 4 == i ? sum : delta;
    }
    const int row = coord.row + lane / 4 + lane % 2 * 8;
    const int chunk = coord.col / kBox + kChunk + lane % 4 / 2;
    if (row < pass().preprocess.out.rows && (!spans_both || chunk % 2 == 0))
      pass().preprocess.deltas[(spans_both ? chunk / 2 : chunk) * pass().preprocess.out.rows + row] = delta;
  }
};

// Returns whether the epilogues support a GEMM's pass. A GEMM with no pass has nothing to object to.
inline bool supports_attention_pass(const FusedGemm& op) {
  const auto is_supported = [](int64_t head_dim) { return head_dim == kBox || head_dim == 2 * kBox; };
  if (op.attention.preprocesses()) {
    const AttentionPreprocess& preprocess = op.attention.preprocess;
    return is_supported(preprocess.head_dim) && op.out.cols % (2 * kBox) == 0 &&
           preprocess.out.rows == op.out.rows && preprocess.out.cols == op.out.cols &&
           all_aligned({preprocess.out}, 8);
  }
  if (!op.attention.rotates()) return true;
  const Rotation& rotation = op.attention.rotate.rotation;
  const auto operands = {rotation.q_weight, rotation.k_weight, op.attention.rotate.out};
  return is_supported(rotation.head_dim) && rotation.table.cols == rotation.head_dim &&
         rotation.q_head_stride == rotation.head_dim && rotation.weight_offset == 0.0F &&
         rotation.q_heads * rotation.head_dim % kTileN == 0 && rotation.qk.cols % kTileN == 0 &&
         all_bf16(operands) && all_aligned(operands, 8) && all_aligned({rotation.table}, 4);
}

}  // namespace tigon::sm90
