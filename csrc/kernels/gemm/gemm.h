// Grouped GEMMs over G groups of rows whose sizes stay on the GPU. They accumulate in fp32. Tensor-core
// kernels round the accumulators once, and once more when adding them to a 16-bit output.
//
// Aligned bf16 runs on the sm90 or sm80 kernels, as core/kernel_table.h chooses. Aligned fp16 runs on the
// sm80 kernels, and everything else on simt.cu. The CPU calls torch's GEMM for each group
// (layers/linear/gemm.cpp). Features that are marked "Fused" require `can_fuse` to hold.
#pragma once

#include <span>

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Group g owns rows [offsets[g], offsets[g + 1]), and each offset is a multiple of 16. Groups may be empty.
struct Groups {
  const int32_t* offsets = nullptr;  // [G + 1], or null for one group of all the rows
  int64_t count = 1;
  const int32_t* by_size = nullptr;  // [G] optional: any order of the groups. Largest first balances best.
};

// The LoRA term, activations x factor. This second GEMM has a small K, and is added to the main GEMM's
// accumulators before they are rounded.
struct LowRank {
  Matrix activations;  // [S, R], the low-rank activations
  Matrix factor;       // laid out like the main GEMM's b, with R in place of K
};

// out[rows of g] (+)= a[rows of g] x b[g], or x b[g]^T. Rows in no group are not written.
struct GroupedGemm {
  Matrix a;                         // [S, K], or any number of rows for a_rows to gather from
  const int32_t* a_rows = nullptr;  // [S] Fused: the rows to gather. A negative index gives zeros.
  Matrix b;                         // [G * K, N], or [G * N, K] if transposed
  bool transposed = false;
  Groups groups;
  LowRank lora;  // Fused
  bool accumulate = false;
  Matrix out;  // [S, N]
};
void run(const GroupedGemm& op, const Gpu& gpu);

// The wgrad GEMM: out[g] (+)= scale * (partial + a[rows of g]^T x b[rows of g]).
struct GroupedWgrad {
  Matrix a;                         // [S, M]
  const int32_t* a_rows = nullptr;  // as in GroupedGemm; at most one of a and b is gathered
  Matrix b;                         // [S, N]
  const int32_t* b_rows = nullptr;
  Groups groups;
  Matrix partial;                // [G * M, N] fp32; optional, and needs `supports_sm90` to hold
  const float* scale = nullptr;  // one value on the device; optional, with the same condition
  bool accumulate = false;
  Matrix out;  // [G * M, N] in the operands' dtype or fp32
};
void run(const GroupedWgrad& op, const Gpu& gpu);

// Fused: the sum of several wgrad GEMMs that all gather rows of the same operand. Hopper reads and writes
// `out` only once. `out` and `accumulate` come from the first term, and the order of the groups from the
// last.
constexpr size_t kMaxWgradTerms = 3;
struct SummedWgrad {
  std::span<const GroupedWgrad> terms;
};
void run(const SummedWgrad& op, const Gpu& gpu);

// Returns whether the operands are aligned bf16, for which every GPU can gather rows and fuse epilogues.
bool can_fuse(const GroupedGemm& op);
// These return whether a single group would run on the Hopper kernel, and whether it would also have enough
// tiles to keep the GPU busy.
bool supports_sm90(const GroupedWgrad& op, const Gpu& gpu);
bool fills_sm90(const GroupedWgrad& op, const Gpu& gpu);

// Fused: the experts' first GEMM with SwiGLU as its epilogue. Rows of `a` are gathered, and b is transposed.
//   gemm.out  = [gate | up]                 optional
//   activated = scales * silu(gate) * up    from the rounded gate and up
constexpr int64_t kSwigluAlignment = 64;  // F must be a multiple of this.
struct GroupedSwiglu {
  GroupedGemm gemm;
  const float* scales;  // [S]
  Matrix activated;     // [S, F]
};
void run(const GroupedSwiglu& op, const Gpu& gpu);

// Fused: a dgrad GEMM with SwiGLU's derivative as its epilogue. a[a_rows] x b is the gradient of `activated`.
constexpr int64_t kSwigluTileWidth = 256;
struct GroupedSwigluGradient {
  GroupedGemm gemm;       // out is the gradient of [gate | up]
  Matrix pre_activation;  // [S, 2F]
  const float* scales;    // [S]
  Matrix grad_scales;     // [ceil(F / kSwigluTileWidth), S] fp32 out: its column sums are the gradient
  Matrix activated;       // [S, F] optional out: the forward pass's result, recomputed
};
void run(const GroupedSwigluGradient& op, const Gpu& gpu);

}  // namespace tigon
