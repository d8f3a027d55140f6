// The output gate of gated attention, over H heads of dimension d: y = x * sigmoid(gate), rounded once.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

struct GateForward {
  Matrix x;     // [T, H d]
  Matrix gate;  // [T, H 2d]: each head's gates are the second half of its 2d columns
  int64_t head_dim;
  Matrix y;  // [T, H d] out
};
TIGON_KERNEL(GateForward);

struct GateBackward {
  Matrix x;
  Matrix gate;
  int64_t head_dim;
  Matrix grad_y;     // [T, H d]
  Matrix grad_x;     // [T, H d] out
  Matrix grad_gate;  // [T, H 2d] out. The first half of each head is not written.
};
TIGON_KERNEL(GateBackward);

}  // namespace tigon
