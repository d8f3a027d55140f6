// How Hopper's decode GEMM divides its work. A tile is two strips of 64 rows of weights, one for each
// consumer warpgroup. Under SwiGLU they are the same rows of the gate and the up projection. The blocks of a
// cluster split a tile's K dimension.
#pragma once

#include "core/sm90.cuh"
#include "kernels/decode_gemm/decode_gemm.h"

namespace tigon::sm90::decode {

constexpr int kStrips = 2;
constexpr int kStripRows = 64;
constexpr int kStripWarps = kWarpgroup / kWarpSize;
constexpr int kConsumerThreads = kStrips * kWarpgroup;
constexpr int kStageCols = kBoxCols;
constexpr int kStripBytes = kStripRows * kBoxRowBytes;

struct SegmentOperands {
  CUtensorMap weight;
  // LoRA extends K by the ranks of all adapters. Loaded at an offset of -first_rank, B is padded with zeros
  // by TMA.
  CUtensorMap lora_b;
  Matrix bias;
  float scale;
  int rows;
  int box_bytes;  // A box is no higher than the segment, because TMA fills zeros slowly.
  int first_strip;
  int first_column;
  int first_rank;
};

struct Strip {
  int segment;
  int first_row;
};

struct Arguments {
  CUtensorMap x;
  CUtensorMap lora_activations;
  SegmentOperands segments[kMaxDecodeSegments];
  Matrix residual;
  Matrix out;
  int segment_count;
  bool swiglu;
  // Whether this launch computes the low-rank activations, beside the launch that follows it.
  bool is_lora_a;
  int depth;  // the GEMM's K
  int lora_stages;
  int log2_splits;
  int token_rows;  // the tokens, rounded up to a whole swizzle pattern
  int stages;      // in shared memory
  int prefetch_stages;

  TIGON_INLINE int splits() const { return 1 << log2_splits; }
  __device__ int split() const { return blockIdx.x & (splits() - 1); }

  // A stage holds the tokens, and then the strips. An MMA that is wider than the tokens reads on into those,
  // and its further results are ignored.
  TIGON_INLINE int token_bytes() const { return token_rows * kBoxRowBytes; }
  TIGON_INLINE int stage_bytes() const { return token_bytes() + kStrips * kStripBytes; }

  // The last tile's second strip may lie past its segment's end.
  __device__ Strip strip(int index) const {
    const int tile = blockIdx.x >> log2_splits;
    if (swiglu) return {index, tile * kStripRows};
    const int strip = tile * kStrips + index;
    int segment = 0;
#pragma unroll
    for (int i = 1; i < kMaxDecodeSegments; ++i)
      segment += i < segment_count && segments[i].first_strip <= strip;
    return {segment, (strip - segments[segment].first_strip) * kStripRows};
  }
};

// The stages of K that this block takes. The first split has the fewest, so LoRA's stages follow its own.
struct SplitRange {
  int first;
  int weight_stages;
  int lora_stages;

  __device__ explicit SplitRange(const Arguments& arguments) {
    const int all = (arguments.depth + kStageCols - 1) / kStageCols;
    const int split = arguments.split();
    first = all * split >> arguments.log2_splits;
    weight_stages = (all * (split + 1) >> arguments.log2_splits) - first;
    lora_stages = split == 0 ? arguments.lora_stages : 0;
  }

  __device__ int stages() const { return weight_stages + lora_stages; }
  __device__ int column(int stage) const { return (first + stage) * kStageCols; }
};

}  // namespace tigon::sm90::decode
