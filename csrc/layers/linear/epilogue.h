// A block may begin with a memory-bound pass over the result of the GEMM before it. It offers that pass to
// the GEMM, and runs the pass itself only if the GEMM declines.
#pragma once

#include "kernels/gemm/fused.h"
#include "layers/call.h"

namespace tigon {

struct Epilogue {
  AttentionPass pass;
  // These own the memory that `pass` reads and writes.
  std::vector<Array> inputs;
  Array rotated;
  Values<float> deltas;
  Array accumulators;
};

}  // namespace tigon
