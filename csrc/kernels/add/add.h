#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Computes out = scale * a + b, in any mix of dtypes. It also serves as a copy and a cast. `out` may alias
// `a` or `b`.
struct Add {
  Matrix a;                      // [R, C]
  Matrix b;                      // [R, C] optional
  Matrix out;                    // [R, C]
  const float* scale = nullptr;  // one value on the device, optional
};
TIGON_KERNEL(Add);

}  // namespace tigon
