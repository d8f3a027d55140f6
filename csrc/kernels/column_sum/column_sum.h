#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Cuts x into S slices of ceil(R / S) rows and sums each: out[s, c] (+)= sum of x[r, c] over slice s.
// A tall matrix is summed in two calls, so that the first has enough slices to fill a GPU.
struct ColumnSum {
  Matrix x;    // [R, C]
  Matrix out;  // [S, C]
  bool accumulate = false;
};
TIGON_KERNEL(ColumnSum);

// Runs two column sums, of the same shape and input dtype, in one launch.
struct ColumnSumPair {
  ColumnSum sums[2];
};
TIGON_KERNEL(ColumnSumPair);

}  // namespace tigon
