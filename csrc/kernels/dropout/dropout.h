#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Computes out = base + x / (1 - rate) where an element is kept, and out = base elsewhere. The mask is a hash
// of the seed and the element's position, the same on every device, so the backward pass needs no saved mask.
struct Dropout {
  Matrix x;             // [R, C]
  Matrix base;          // [R, C] optional
  Matrix out;           // [R, C], may alias x or base
  const int32_t* seed;  // one value on the device
  float rate;           // in [0, 1)
};
TIGON_KERNEL(Dropout);

}  // namespace tigon
