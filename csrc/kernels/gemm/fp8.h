// Hopper's FP8 GEMMs, whose operands are in the layouts of kernels/fp8/fp8.h. All other matrices are aligned
// bf16.
//
// The tensor cores keep only about 14 bits of an FP8 GEMM's accumulators. That matters most for a weight's
// gradient, whose terms may all have one sign, so the wgrad GEMM splits K into chunks of at most
// kMaxFp8AccumulatedRows rows.
#pragma once

#include "kernels/gemm/gemm.h"

namespace tigon {

// The FP8 version of FusedGemm and GroupedGemm. The weights are [G, N, K]. They are rowwise for the forward
// GEMM, and columnwise for the dgrad GEMM, which `backward` selects.
struct Fp8Gemm {
  bool backward = false;
  const uint8_t* a = nullptr;  // [a_count, k]
  int64_t a_count = 0;
  int64_t k = 0;
  const int32_t* a_rows = nullptr;  // [S] optional: rows to gather; excludes `epilogue_input` and SwiGLU
  const float* a_amaxes = nullptr;  // [S]
  const uint8_t* weights = nullptr;
  const float* weight_amaxes = nullptr;  // [G]
  Groups groups;
  LowRank lora;
  Matrix epilogue_input;  // a residual in the forward pass, and SwiGLU's input in the backward pass
  Matrix out;
  // [S], zeroed by the caller. The kernel writes the row amaxes of `activated`, or in the backward pass those
  // of `out`. With gathered rows, the backward pass requires this field. Without them, it selects the SwiGLU
  // epilogue, whose width must be a multiple of kSwigluAlignment.
  float* amaxes = nullptr;
  Matrix activated;
};
void run(const Fp8Gemm& op, const Gpu& gpu);

// The operands that one backward pass contributes to a weight's gradient.
struct Fp8WgradTerm {
  const uint8_t* gradient;  // columnwise and prescaled
  const float* prescaled_amax;
  const uint8_t* input;    // columnwise
  const int32_t* offsets;  // as in Groups
  int64_t rows;
};

constexpr int kMaxFp8Terms = 4;
constexpr int kMaxFp8AccumulatedRows = 2048;

// out[g] (+)= the sum over the terms of gradient[rows of g, some columns]^T x input[rows of g]
struct Fp8Wgrad {
  std::span<const Fp8WgradTerm> terms;
  int64_t gradient_cols;
  int64_t first_col;
  Groups groups;  // Its offsets are not used.
  bool accumulate;
  Matrix out;  // [G * M, N] in bf16 or fp32
};
void run(const Fp8Wgrad& op, const Gpu& gpu);

}  // namespace tigon
