// Hopper's products of FP8 operands, in the layouts of kernels/fp8/fp8.h. All else is aligned bf16.
//
// Tensor cores keep about 14 bits of an FP8 product's running sum. That matters most for a weight's gradient,
// whose terms may all have one sign, so those are summed in stretches of at most kLongestFp8Sum rows.
#pragma once

#include "kernels/gemm/gemm.h"

namespace tigon {

// As FusedGemm and GroupedGemm, with W being [G, N, K] in rows, or for the backward pass, in slabs.
struct Fp8Gemm {
  bool backward = false;
  const uint8_t* a = nullptr;  // [a_count, depth]
  int64_t a_count = 0;
  int64_t depth = 0;
  const int32_t* a_rows = nullptr;  // [S] optional, with neither a side nor SwiGLU
  const float* a_peaks = nullptr;   // [S]
  const uint8_t* weights = nullptr;
  const float* weight_peaks = nullptr;  // [G]
  Groups groups;
  LowRank lora;
  Matrix side;  // Forward, a residual. Backward, SwiGLU's input.
  Matrix out;
  // [S] zeros, which rise to the peaks of `activated`, or backward, of `out`. With picked rows, the backward
  // pass needs them. Otherwise they ask for SwiGLU, whose width is a multiple of kSwigluAlignment.
  float* peaks = nullptr;
  Matrix activated;
};
void run(const Fp8Gemm& op, const Gpu& gpu);

// One pass's share of a weight's gradient.
struct Fp8WgradTerm {
  const uint8_t* gradient;  // folded slabs
  const float* folded_peak;
  const uint8_t* input;    // slabs
  const int32_t* offsets;  // as in Groups
  int64_t rows;
};

constexpr int kMaxFp8Terms = 4;
constexpr int kLongestFp8Sum = 2048;

// out[g] (+)= the sum over the terms of gradient[rows of g, some columns]^T x input[rows of g]
struct Fp8Wgrad {
  std::span<const Fp8WgradTerm> terms;
  int64_t gradient_cols;
  int64_t first_col;
  Groups groups;  // Its offsets are not used.
  bool accumulate;
  Matrix out;                      // [G * M, N] in bf16 or fp32
  int32_t* tiles_taken = nullptr;  // a zero, which lets groups of uneven sizes keep all blocks busy
};
void run(const Fp8Wgrad& op, const Gpu& gpu);

}  // namespace tigon
