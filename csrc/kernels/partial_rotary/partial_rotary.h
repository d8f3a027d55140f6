// A zero-centered RMSNorm over each of H heads of dimension d, followed by RoPE on the first r elements:
//   n = x / sqrt(mean_d(x^2) + eps) * (1 + weight)
//   [a | b | rest] of n becomes [a cos - b sin | b cos + a sin | rest], rounded once
// d is a multiple of 8 up to 256, and r is even. Outputs must not alias any other operand.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

struct PartialRotation {
  Matrix x;             // [T, H head_stride]: each head is the first d of its columns
  int64_t head_stride;  // a multiple of d
  Matrix weight;        // [1, d]
  Matrix table;         // [T, r] fp32: [cos | sin]
  float eps;
};

struct PartialRotateForward {
  PartialRotation rotation;
  Matrix out;  // [T, H d]
};
TIGON_KERNEL(PartialRotateForward);

struct PartialRotateBackward {
  PartialRotation rotation;
  Matrix grad_out;  // [T, H d], in any dtype
  Matrix grad_x;    // out, laid out as x. The columns between heads are not written.
  Matrix partials;  // [P, d] fp32 out. Its column sums are the weight's gradient.
};
TIGON_KERNEL(PartialRotateBackward);

}  // namespace tigon
