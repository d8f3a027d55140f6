// Cross-entropy with no pass over the logits. The head's GEMM stores their exponentials, and the softmax's
// normalisation is applied to the small operands and results of the backward GEMMs instead. For a row h with
// logits z, target t and weight w:
//   e[v]   = exp(z[v] - shift), but 0 at the target
//   others = sum_v e[v]
//   factor = w / (others + exp(z[t] - shift))
//   dz     = factor * e, but -factor * others at the target
// The logits are rounded to the inputs' dtype first, as a stored logit would be.
//
// bf16 has fp32's range, so one shift suits the logits of usual models. A row that it does not suit gets its
// own from CheckShifts, and the GEMM then runs again.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr float kDefaultShift = 32;
// A row's largest logit may be this far from its shift. Then e and factor * h are in range.
constexpr float kShiftTolerance = 48;
constexpr int kExpTileCols = 256;

// The statistics of kExpTileCols logits of a row, without the target's.
struct alignas(8) ExpTileStats {
  float sum;  // of e, before it is rounded
  float max;  // of z
};

// The exponentials of R rows of V logits.
struct Exponentials {
  Matrix values;           // [R, V], whose rows start on 16 bytes
  const int32_t* targets;  // [R], as in CrossEntropy
  ExpTileStats* stats;     // [tiles(), R]
  float* target_logits;    // [R]
  float* shifts;           // [R]

  TIGON_INLINE int64_t tiles() const { return ceil_div(values.cols, kExpTileCols); }
};

// Hopper's GEMM, on aligned bf16. It writes `values`, `stats` and `target_logits`.
struct ExpGemm {
  Matrix hidden;  // [R, D]
  Matrix weight;  // [V, D]
  Exponentials out;
  // With this flag, the GEMM uses `shifts`, and runs only if the flag is set. Otherwise it uses
  // kDefaultShift.
  const int32_t* repeats = nullptr;
};
void run(const ExpGemm& op, const Gpu& gpu);

// Writes `shifts` after a GEMM with the default shift. If any row needs another shift, it sets `repeats`.
struct CheckShifts {
  Exponentials exponentials;
  int32_t* repeats;
};
void run(const CheckShifts& op, const Gpu& gpu);

// The CPU's counterpart of those two. It starts from the logits, in `values`.
struct Exponentiate {
  Exponentials exponentials;
};
void run(const Exponentiate& op, const Cpu& cpu);

// Computes each row's loss, and what the backward GEMMs need.
struct NormalizeRows {
  Exponentials exponentials;
  const float* weights;  // [R] optional
  Matrix hidden;         // [R, D], where D is a multiple of 8
  // The rest are outputs.
  float* results;        // [R, 2], as in CrossEntropy
  float* factors;        // [R]
  float* target_grads;   // [R] dz at the target
  Matrix scaled_hidden;  // [R, D] optional: factor * h, so that the wgrad GEMM is e^T x scaled_hidden
};
TIGON_KERNEL(NormalizeRows);

// Computes the hidden states' gradient: grad = factor * unnormalized + target_grad * weight[target].
struct FinishHiddenGradient {
  Matrix unnormalized;  // [R, D] e x weight, in fp32, since the two terms may nearly cancel
  Matrix weight;        // [V, D]
  const int32_t* targets;
  const float* factors;
  const float* target_grads;
  Matrix grad;  // [R, D] out
};
TIGON_KERNEL(FinishHiddenGradient);

}  // namespace tigon
