// A warp's share of the decode GEMM: 16 rows of weights, some of their columns, and all tokens.
//
// The weights are the MMA's A operand, so that few tokens waste only its narrow N dimension, and they go
// straight from global memory to registers. An RMSNorm needs no pass of its own: its weight scales the tokens
// as they are loaded, and the caller applies rstd to the results.
#pragma once

#include "core/access.h"
#include "core/sm80.cuh"
#include "core/warp_mma.cuh"
#include "kernels/decode_gemm/decode_gemm.h"
#include "kernels/quantize/formats.h"
#include "kernels/quantize/quantize.h"

namespace tigon::decode {

constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;
constexpr int kLoadsInFlight = 4;  // for each of a lane's two rows

inline __device__ uint4 fma_bf16x8(const uint4& a, const uint4& b, const uint4& c) {
  const auto fma = [](uint32_t sum, uint32_t left, uint32_t right) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
    return sum;
  };
  return {fma(c.x, a.x, b.x), fma(c.y, a.y, b.y), fma(c.z, a.z, b.z), fma(c.w, a.w, b.w)};
}

struct WeightRow {
  const char* data;
  const BFloat16* scales;  // if it is quantised

  // A row past the matrix's end repeats the last one, because the whole warp must reach the MMAs.
  static __device__ WeightRow of(const Matrix& matrix, int64_t bits, int64_t row) {
    row = smaller(row, matrix.rows - 1);
    const auto* data = static_cast<const char*>(matrix.data);
    const int64_t row_bytes = matrix.stride * bits / 8;
    const auto* scales = reinterpret_cast<const BFloat16*>(data + matrix.rows * row_bytes);
    return {data + row * row_bytes, scales + row * (matrix.cols / kQuantizedBlock)};
  }
};

// Rows g and g + 8 of the tile, for lane 4g + t.
using LaneRows = WeightRow[2];

// A step is 64 bytes of each row. The warp takes every `stride`th step from `first` on.
struct Steps {
  int first;
  int stride;
};

template <int kTiles, bool kHasNorm>
class WarpGemm {
 public:
  __device__ explicit WarpGemm(const DecodeGemm& op) : op_(op) {}

  // Prefetching is safe before the previous kernel ends, and keeps the memory busy in between.
  __device__ void prefetch(const LaneRows& rows, int64_t bits, Steps steps) const {
    const int64_t byte = (steps.first + lane_in_quad() * steps.stride) * 64;
    if (byte >= op_.x.cols * bits / 8) return;
    for (const WeightRow& row : rows) sm80::prefetch_to_l2(row.data + byte);
  }

  template <int kBits>
  __device__ __forceinline__ void accumulate(const LaneRows& rows, Steps steps) {
    constexpr int kLaneCols = 8 * sizeof(uint4) / kBits;
    // Dequantising and a second tile of tokens together leave too few registers for a full batch of loads.
    constexpr int kLoads = kBits < 16 && kTiles > 1 ? kLoadsInFlight / 2 : kLoadsInFlight;
    const int cols = static_cast<int>(op_.x.cols);
    const int spacing = steps.stride * 4 * kLaneCols;
#pragma unroll 1
    for (int first = steps.first * 4 * kLaneCols; first < cols; first += kLoads * spacing) {
      const auto col_of = [&](int step) { return first + step * spacing + lane_in_quad() * kLaneCols; };
      uint4 loaded[kLoads][2]{};
      BFloat16 scales[kLoads][2]{};
#pragma unroll
      for (int i = 0; i < 2 * kLoads; ++i) {
        const unsigned col = col_of(i / 2);
        if (col >= cols) continue;
        const WeightRow& row = rows[i % 2];
        loaded[i / 2][i % 2] =
            load_bf16x8_streaming(reinterpret_cast<const BFloat16*>(row.data + col / 8 * kBits));
        if constexpr (kBits < 16) scales[i / 2][i % 2] = row.scales[col / kQuantizedBlock];
      }
#pragma unroll
      for (int step = 0; step < kLoads; ++step) {
        if (first + step * spacing >= cols) break;
        // A lane past the last column has zeros for weights, so any of the tokens' columns will do.
        const int col = min(col_of(step), cols - kLaneCols);
#pragma unroll
        for (int part = 0; part < kLaneCols / 8; ++part) {
          multiply(expand<kBits>(loaded[step][0], scales[step][0], part),
                   expand<kBits>(loaded[step][1], scales[step][1], part), col + 8 * part,
                   col == col_of(step));
        }
      }
    }
  }

  // Adds one step of other operands. `tokens_of` returns the lane's 8 columns of a token.
  template <class TokensOf>
  __device__ __forceinline__ void add(const uint4& upper, const uint4& lower, const TokensOf& tokens_of) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) mma_warp_step(acc_[tile], upper, lower, tokens_of(token(tile)));
  }

  // Writes each token's results for the 16 rows, and after them the sum of its squares.
  __device__ __forceinline__ void store(float (&results)[kTiles * kTileTokens][kTileRows + 1]) const {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int in_tile = 2 * lane_in_quad() + i % 2;
      float* result = results[i / 4 * kTileTokens + in_tile];
      result[lane_row() + i % 4 / 2 * 8] = acc_[i / 4][i % 4];
      if (i % 4 < 2 && in_tile == lane_row()) result[kTileRows] = gram_[i / 4][i % 4];
    }
  }

 private:
  // A lane past the last token repeats it.
  __device__ int token(int tile) const {
    return min(tile * kTileTokens + lane_row(), static_cast<int>(op_.x.rows) - 1);
  }

  // Returns 8 of the loaded values as bf16.
  template <int kBits>
  __device__ __forceinline__ uint4 expand(const uint4& loaded, BFloat16 scale, int part) const {
    if constexpr (kBits == 16) return loaded;
    const auto value = [&](int i) {
      const int bit = (8 * part + i) * kBits;
      const uint32_t q = reinterpret_cast<const uint32_t*>(&loaded)[bit / 32] >> bit % 32;
      // Each half of the warp holds NF4's levels, and a shuffle reads only the low bits of its index.
      return widen(scale) * (kBits == 8 ? Int8Format::level(q) : __shfl_sync(kAllLanes, nf4_level_, q, 16));
    };
    const auto pair = [&](int i) { return narrow_pair(value(2 * i), value(2 * i + 1)); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  __device__ __forceinline__ void multiply(const uint4& upper, const uint4& lower, int col, bool is_inside) {
    // Lanes past the last token load nothing. With few tokens, their loads would take more of the L1's cycles
    // than the weights do.
    const bool has_token = kTiles > 1 || lane_row() < static_cast<int>(op_.x.rows);
    const auto load = [&](const Matrix& matrix, int row) {
      if (!has_token) return uint4{};
      return *reinterpret_cast<const uint4*>(matrix.at<BFloat16>(row, col));
    };
    const auto masked = [](const uint4& x, bool keeps) { return keeps ? x : uint4{}; };
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      uint4 x = load(op_.x, token(tile));
      if constexpr (kHasNorm) {
        mma_warp_step(gram_[tile], masked(x, is_inside), {}, x);
        x = fma_bf16x8(x, load(op_.norm_weight, 0), masked(x, op_.norm_is_from_one));
      }
      mma_warp_step(acc_[tile], upper, lower, x);
    }
  }

  const DecodeGemm& op_;
  float nf4_level_ = Nf4Format::level(threadIdx.x);
  MmaAccumulator acc_[kTiles]{};
  MmaAccumulator gram_[kTiles]{};  // of the tokens with each other. The diagonal is their sums of squares.
};

}  // namespace tigon::decode
