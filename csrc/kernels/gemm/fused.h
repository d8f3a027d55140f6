// A projection's forward GEMM and its dgrad GEMM on Hopper. Each is one launch over weights that need not be
// contiguous, with the surrounding elementwise work fused into the epilogue. All operands are bf16.
#pragma once

#include "kernels/activation/activation.h"
#include "kernels/attention/tiled.h"
#include "kernels/gemm/gemm.h"
#include "kernels/lora/lora.h"
#include "kernels/rotary/rotary.h"

namespace tigon {

constexpr int kMaxFusedSegments = 3;

// A pass of attention that the GEMM runs on `out` in its epilogue, for heads of 64 or 128.
struct AttentionPass {
  // Forward, if it has a table. Its `qk` stands for the first columns of the GEMM's `out`, and they are
  // overwritten if it has no `out` of its own.
  RotateForward rotate;
  // Backward, if it has deltas. The GEMM's `out` is its grad_out.
  AttentionPreprocess preprocess;

  bool rotates() const { return rotate.rotation.table.present(); }
  bool preprocesses() const { return preprocess.deltas != nullptr; }
};

// W is the segments' weights, stacked. The forward pass computes:
//   out       = round(a W^T + lora + biases) + aux    optional if there is an activation
//   activated = activation(out)
// The backward pass, with g = round(a W + lora), computes:
//   out       = g, or with an activation, the gradient of that activation's input `aux`
//   activated = activation(aux)                       optional
struct FusedGemm {
  bool backward = false;
  Matrix a;  // [T, K]
  int segments = 0;
  Matrix weights[kMaxFusedSegments];
  Matrix biases[kMaxFusedSegments];  // each optional
  LowRank lora;                      // optional; its factor spans all segments
  // If `lora` has activations but no factor, these adapters' B (forward) or A (backward) are read where they
  // are stored. The backward pass then applies each adapter's dropout mask to that adapter's term.
  LoraAdapters adapters;
  Activation activation = Activation::none;
  Matrix aux;  // optional, with the shape of `out`
  Matrix out;
  Matrix activated;
  AttentionPass attention{};  // optional; excludes an activation and `aux`
};

// Returns whether the fused kernel supports these operands, and would be faster than separate kernels. Where
// the step `is_host_bound`, those are also charged for the host's time in launching them.
bool is_worth_fusing(const FusedGemm& op, const Gpu& gpu, bool is_host_bound);
// The next kernel may start before this one ends, but only once every kernel before this one has finished.
void run(const FusedGemm& op, const Gpu& gpu);

}  // namespace tigon
