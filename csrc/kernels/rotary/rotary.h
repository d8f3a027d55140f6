// Rotary positions over T tokens with H query and G key heads of size d, a multiple of 8 up to 256.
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

struct Rotation {
  Matrix qk;        // [T, (H + G) d] as projected
  Matrix q_weight;  // [1, d] optional: an RMSNorm over each head comes first
  Matrix k_weight;  // [1, d] with q_weight
  Matrix table;     // [T, d] fp32
  int64_t query_heads;
  float eps;
};

// Each head [a | b] becomes [a cos - b sin | b cos + a sin], rounded once. One read and one write.
struct RotateForward {
  Rotation rotation;
  Matrix out;  // [T, (H + G) d]
};
TIGON_KERNEL(RotateForward);

struct RotateBackward {
  Rotation rotation;
  Matrix grad_q;    // [T, H d]; this and the next may be their parts of grad_qk
  Matrix grad_k;    // [T, G d]
  Matrix grad_qk;   // [T, (H + G) d] out
  Matrix partials;  // [P, 2d] fp32 out, with weights: column sums give [grad_q_weight | grad_k_weight]
};
TIGON_KERNEL(RotateBackward);

}  // namespace tigon
