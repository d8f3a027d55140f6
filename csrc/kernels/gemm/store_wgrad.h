// Moves a library's grouped wgrad GEMM into a gradient, since torch's grouped GEMMs allocate their result and
// cannot accumulate. On Blackwell they also leave an empty group's result undefined, so it is never read.
#pragma once

#include "kernels/gemm/gemm.h"

namespace tigon {

// out[g] (+)= wgrad[g], or zero if group g has no rows.
struct StoreGroupedWgrad {
  Matrix wgrad;  // [G * M, N]
  Groups groups;
  bool accumulate = false;
  Matrix out;  // [G * M, N]
};
void run(const StoreGroupedWgrad& op, const Gpu& gpu);

}  // namespace tigon
