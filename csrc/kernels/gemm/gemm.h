// GEMMs over G groups of rows whose sizes stay on the GPU. Sums are fp32. Tensor-core kernels round them
// once, and once more when they are added to a 16-bit result.
//
// Aligned bf16 runs on the sm90 or sm80 kernels, as core/kernel_table.h chooses. Aligned fp16 runs on the
// sm80 ones, and the rest on plain_product.cu. The CPU uses torch's GEMM for each group
// (ops/linear/gemm.cpp). What is marked Fused needs `can_fuse` to hold.
#pragma once

#include <span>

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Group g owns rows [offsets[g], offsets[g + 1]), and each offset is a multiple of 16. Groups may be empty.
struct Groups {
  const int32_t* offsets = nullptr;  // [G + 1], or null for one group of all the rows
  int64_t count = 1;
  const int32_t* by_size = nullptr;  // [G] optional, in any order. The largest first balances the work.
};

// A second, shallow product that joins the sum before it is rounded: an adapter's.
struct LowRank {
  Matrix thin;    // [S, R]
  Matrix factor;  // as the product's b, with R for K
};

// out[rows of g] (+)= a[rows of g] x b[g], or x b[g]^T. Rows in no group are not written.
struct GroupedGemm {
  Matrix a;                         // [S, K], or any number of rows for a_rows to pick from
  const int32_t* a_rows = nullptr;  // [S] Fused. A negative index gives zeros.
  Matrix b;                         // [G * K, N], or [G * N, K] if transposed
  bool transposed = false;
  Groups groups;
  LowRank lora;  // Fused
  bool accumulate = false;
  Matrix out;  // [S, N]
};
void run(const GroupedGemm& op, const Gpu& gpu);

// out[g] (+)= scale * (seed + a[rows of g]^T x b[rows of g]): a weight's gradient.
struct GroupedWgrad {
  Matrix a;                         // [S, M]
  const int32_t* a_rows = nullptr;  // as above, for at most one of a and b
  Matrix b;                         // [S, N]
  const int32_t* b_rows = nullptr;
  Groups groups;
  Matrix seed;                   // [G * M, N] fp32, optional, and only if `fills_sm90` holds
  const float* scale = nullptr;  // one value on the device, likewise
  bool accumulate = false;
  Matrix out;  // [G * M, N] in the operands' dtype or fp32
};
void run(const GroupedWgrad& op, const Gpu& gpu);

// Fused: the sum of several that pick rows of the same operand. Hopper reads and writes `out` only once. It
// takes `out` and `accumulate` from the first, and the order of the groups from the last.
constexpr size_t kMaxWgradTerms = 3;
struct SummedWgrad {
  std::span<const GroupedWgrad> terms;
};
void run(const SummedWgrad& op, const Gpu& gpu);

// Whether the operands are aligned bf16, with which every GPU gathers rows and runs epilogues.
bool can_fuse(const GroupedGemm& op);
// Whether a single group runs on the Hopper kernel with enough tiles to keep the GPU busy.
bool fills_sm90(const GroupedWgrad& op, const Gpu& gpu);

// Fused: the experts' first GEMM with SwiGLU on its tiles. Rows of `a` are picked, and b is transposed.
//   product.out = [gate | up]                          optional
//   activated   = scales * silu(gate) * up             from the rounded gate and up
constexpr int64_t kSwigluAlignment = 64;  // of F
struct GroupedSwiglu {
  GroupedGemm gemm;
  const float* scales;  // [S]
  Matrix activated;     // [S, F]
};
void run(const GroupedSwiglu& op, const Gpu& gpu);

// Fused: its gradient, where a[a_rows] x b is that of `activated`.
constexpr int64_t kSwigluTileWidth = 256;
struct GroupedSwigluGradient {
  GroupedGemm gemm;       // out is the gradient of [gate | up]
  Matrix pre_activation;  // [S, 2F]
  const float* scales;    // [S]
  Matrix grad_scales;     // [ceil(F / kSwigluTileWidth), S] fp32 out: its column sums are the gradient
  Matrix activated;       // [S, F] out again, optional
};
void run(const GroupedSwigluGradient& op, const Gpu& gpu);

}  // namespace tigon
