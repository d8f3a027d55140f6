#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// out = base + x / (1 - rate) where an element is kept, and base elsewhere. The choice is a hash of the seed
// and the element's place, the same on every device, so the backward pass needs no saved mask.
struct Dropout {
  Matrix x;             // [R, C]
  Matrix base;          // [R, C] optional
  Matrix out;           // [R, C], may be either
  const int32_t* seed;  // one value on the device
  float rate;           // in [0, 1)
};
TIGON_KERNEL(Dropout);

}  // namespace tigon
