// A dense projection for decoding, where there are few tokens and the time goes into reading the weights. For
// each segment, with n = x, or x's RMSNorm if there is a norm weight:
//   y = round(n W^T + round(lora_scale n A^T) B^T + bias)
// `out` is the segments' y side by side, plus the residual. With SwiGLU, it is silu(y of the first) * y of
// the second. Quantised weights are read as they are stored, and round to the values that Dequantize gives.
//
// It is one launch, or two with LoRA, and reads each weight once. Within one kernel, a row's result depends
// neither on the other rows nor on their number.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int kMaxDecodeSegments = 4;
constexpr int kMaxDecodeRows = 16;
constexpr int kMaxSm90DecodeRows = 128;

struct DecodeSegment {
  Matrix weight;      // [N, K]. If it is quantised, `data` is the packed matrix.
  int64_t bits = 16;  // 4 or 8 if it is quantised
  Matrix bias;        // [1, N] optional, in any dtype
  Matrix lora_a;      // [rank, K] optional
  Matrix lora_b;      // [N, rank]
  float lora_scale = 0.0F;
};

struct DecodeGemm {
  Matrix x;            // [T, K]
  Matrix norm_weight;  // [1, K] optional
  bool norm_is_from_one = false;
  float eps = 0.0F;
  int segment_count = 0;
  DecodeSegment segments[kMaxDecodeSegments];
  bool swiglu = false;  // It needs two segments of one width and format, and excludes a residual.
  Matrix residual;      // optional, with the shape of `out`, in any dtype
  Matrix out;           // in any dtype
  float* workspace = nullptr;
};

// The kernel needs bf16 whose rows are aligned to 16 bytes. The outputs need not be set yet.
bool is_supported(const DecodeGemm& op);
// Returns the number of floats that `workspace` needs.
int64_t workspace_size(const DecodeGemm& op);
// Runs the portable kernel, which takes at most kMaxDecodeRows.
void run(const DecodeGemm& op, const Gpu& gpu);

// Hopper's kernel takes more rows, but no quantised weights. `op` must also meet `is_supported`, and
// `run_sm90` takes it without its norm.
bool supports_sm90(const DecodeGemm& op, const Gpu& gpu);
int64_t sm90_workspace_size(const DecodeGemm& op);
void run_sm90(const DecodeGemm& op, const Gpu& gpu);

}  // namespace tigon
