#pragma once

#include <span>

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// A strided batch with one matrix for each group. Element (g, r, c) is data[r * stride + g * group_stride + c
// * col_stride].
struct BatchedMatrix {
  Matrix first;
  int64_t group_stride = 0;
  int64_t col_stride = 1;
};

// Computes to (+)= factor * from, in any dtypes. `from` gives the shape, which must have fewer than 2^31
// elements in all.
struct StridedCopy {
  BatchedMatrix from;
  BatchedMatrix to;
  float factor = 1.0F;
  bool accumulate = false;
};

// Runs small copies, several in each launch. No two of them may write the same element.
struct Rearrange {
  std::span<const StridedCopy> copies;
  int64_t groups = 1;
};
TIGON_KERNEL(Rearrange);

}  // namespace tigon
