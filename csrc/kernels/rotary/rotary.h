// Rotary position embedding (RoPE) over T tokens, with H query heads and G KV heads of dimension d, a
// multiple of 8 up to 256.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// table[t] = scale * [cos | sin](positions[axis[i], t] * frequencies[i]), always in fp32.
// The axis of each frequency makes this plain RoPE, interleaved mRoPE or the vision tower's axial RoPE;
// the frequencies and the scale make it linear, Llama-3 or YaRN. An axis out of range gives NaN.
struct RotaryTable {
  const int32_t* positions;  // [A, T]
  int64_t axes;              // A
  const float* frequencies;  // [d / 2]
  const int32_t* axis;       // [d / 2]
  float scale;
  Matrix table;  // [T, d] out
};
TIGON_KERNEL(RotaryTable);

// The inputs of the fused QK-norm and RoPE.
struct Rotation {
  Matrix qk;        // [T, (H + G) d] as projected
  Matrix q_weight;  // [1, d] optional: the weight of an RMSNorm over each head, applied before RoPE
  Matrix k_weight;  // [1, d], present whenever q_weight is
  Matrix table;     // [T, d] fp32
  int64_t q_heads;
  float eps;
};

// Each head [a | b] becomes [a cos - b sin | b cos + a sin], rounded once. The kernel reads and writes each
// element once.
struct RotateForward {
  Rotation rotation;
  Matrix out;  // [T, (H + G) d]; may alias rotation.qk
};
TIGON_KERNEL(RotateForward);

struct RotateBackward {
  Rotation rotation;
  Matrix grad_q;   // [T, H d]; may alias its columns of grad_qk
  Matrix grad_k;   // [T, G d]; may alias its columns of grad_qk
  Matrix grad_qk;  // [T, (H + G) d] out
  // [P, 2d] fp32 out, only with a QK-norm. Its column sums are [grad_q_weight | grad_k_weight].
  Matrix partials;
};
TIGON_KERNEL(RotateBackward);

}  // namespace tigon
