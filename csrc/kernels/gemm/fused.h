// A projection's forward product and its input's gradient on Hopper, each as one launch over weights that
// need not be adjacent, with the elementwise work around them done on the tile. All operands are bf16.
#pragma once

#include "kernels/activation/activation.h"
#include "kernels/gemm/gemm.h"

namespace tigon {

constexpr int kMaxFusedSegments = 3;

// Forward, W being the weights stacked:
//   out = a W^T + extra + biases, rounded, + side      optional if there is an activation
//   activated = activation(out)
// Backward, with g = a W + extra, rounded:
//   out = g, or with an activation, the gradient of its input `side`
//   activated = activation(side)     optional
struct FusedGemm {
  bool backward = false;
  Matrix a;  // [T, K]
  int segments = 0;
  Matrix weights[kMaxFusedSegments];
  Matrix biases[kMaxFusedSegments];  // each optional
  LowRank lora;                      // optional; its factor spans all segments
  Activation activation = Activation::none;
  Matrix side;  // shaped as out; optional
  Matrix out;
  Matrix activated;
};

// Whether the kernel takes these operands, and would be faster than separate ones.
bool is_worth_fusing(const FusedGemm& op, const Gpu& gpu);
void run(const FusedGemm& op, const Gpu& gpu);

}  // namespace tigon
