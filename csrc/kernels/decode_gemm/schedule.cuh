// The stream-K schedule that the decode GEMM and its epilogue share.
//
// All matrices, LoRA's A among them, are cut into tiles of 128 rows, and a tile into steps of 64 columns. Each
// block takes an equal run of those steps, whatever the matrices' shapes, and writes a partial sum for each
// tile that its run touches.
#pragma once

#include "core/access.h"
#include "core/launch.cuh"
#include "kernels/decode_gemm/decode_gemm.h"
#include "kernels/quantize/quantize.h"

namespace tigon::decode {

constexpr int kTileRows = 128;
constexpr int kStepCols = kQuantizedBlock;
constexpr int kGemmWarps = 8;

// The rows of a matrix from one tile on.
struct WeightRows {
  const char* data;
  const BFloat16* scales;  // [rows, steps], if it is quantised
  int row_bytes;
  int rows;
  int bits;
};

struct Schedule {
  WeightRows matrices[2 * kMaxDecodeSegments];  // each segment's weight, and then its A, which may have no rows
  int first_tiles[2 * kMaxDecodeSegments + 1];
  int steps;  // of a tile
  int all_steps;
  int block_steps;
  int tokens;
  float* partials;  // [tiles + blocks - 1, tokens, kTileRows], of which block b has number b + t for tile t
  float* squares;   // [tokens, kGemmWarps]: parts of the sum of each token's squares, if there is a norm
  int prefetch_steps;
  int evicts;

  static Schedule of(const DecodeGemm& op, const Gpu& gpu);

  int blocks() const { return static_cast<int>(ceil_div(all_steps, block_steps)); }
  int64_t partials_size() const { return int64_t{all_steps / steps + blocks() - 1} * tokens * kTileRows; }

  __device__ WeightRows rows_from(int tile) const {
    int index = 0;
    while (index + 1 < 2 * kMaxDecodeSegments && first_tiles[index + 1] <= tile) ++index;
    const WeightRows& all = matrices[index];
    const int64_t first = (tile - first_tiles[index]) * kTileRows;
    return {all.data + first * all.row_bytes, all.scales + first * steps, all.row_bytes,
            all.rows - static_cast<int>(first), all.bits};
  }

  __device__ Matrix partial_of(int block, int tile) const {
    return {partials + int64_t{block + tile} * tokens * kTileRows, DType::f32, tokens, kTileRows, kTileRows};
  }
};

void run_stream_k(const DecodeGemm& op, const Schedule& schedule, const Gpu& gpu);

}  // namespace tigon::decode
