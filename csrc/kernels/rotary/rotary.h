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
  const float* frequencies;  // [r / 2]
  const int32_t* axis;       // [r / 2]
  float scale;
  Matrix table;  // [T, r] out
};
TIGON_KERNEL(RotaryTable);

// The inputs of the fused QK-norm and RoPE. The norm is optional, and RoPE turns the first r elements:
//   n = x / sqrt(mean_d(x^2) + eps) * (weight_offset + weight)
//   [a | b | rest] of n becomes [a cos - b sin | b cos + a sin | rest], rounded once
struct Rotation {
  Matrix qk;        // [T, H q_head_stride + G d], as projected
  Matrix q_weight;  // [1, d] optional
  Matrix k_weight;  // [1, d], present whenever q_weight is
  Matrix table;     // [T, r] fp32, with r even and at most d
  int64_t q_heads;
  int64_t head_dim;
  float eps;
  int64_t q_head_stride = head_dim;  // Qwen3.5 follows each head of q with d gates, which are left alone.
  float weight_offset = 0.0F;        // 1 for a zero-centered norm

  TIGON_INLINE int64_t heads() const { return q_heads + (qk.cols - q_heads * q_head_stride) / head_dim; }
  // Returns the first column of a head in `qk`. The heads of k are numbered from H on.
  TIGON_INLINE int64_t column_of(int64_t head) const {
    return head * head_dim + smaller(head, q_heads) * (q_head_stride - head_dim);
  }
};

// Reads and writes each element once.
struct RotateForward {
  Rotation rotation;
  Matrix out;  // [T, (H + G) d]; may be `qk` itself if that has no gates
};
TIGON_KERNEL(RotateForward);

// Reads `qk` only if there is a norm.
struct RotateBackward {
  Rotation rotation;
  Matrix grad_q;   // [T, H d] in any dtype; may alias its columns of grad_qk
  Matrix grad_k;   // [T, G d] in any dtype; may alias its columns of grad_qk
  Matrix grad_qk;  // out, laid out as `qk`, which it may alias
  // [P, 2d] fp32 out, optional. Its column sums are [grad_q_weight | grad_k_weight].
  Matrix partials;
};
TIGON_KERNEL(RotateBackward);

}  // namespace tigon
