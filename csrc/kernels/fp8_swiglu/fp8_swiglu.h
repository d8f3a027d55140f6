// The experts' SwiGLU and its gradient, fused with the cast to FP8 (kernels/fp8/fp8.h). A GEMM's epilogue
// cannot do that cast, since it sees only a part of each row, and a row's scale depends on the whole row.
#pragma once

#include "kernels/fp8/fp8.h"

namespace tigon {

// In the forward pass, the result is scales * SwiGLU(x). With `grad_y`, the result is x's gradient, whose
// columnwise data is prescaled. S is a multiple of 16, and all matrices have one dtype, which on a GPU is
// bf16.
struct SwigluToFp8 {
  Matrix x;             // [S, 2F]
  const float* scales;  // [S]
  Matrix grad_y;        // [S, F]
  // This gives the result's shape and the destinations of its FP8 data. Its unquantised values are optional
  // if `tile_fits_in_shared_memory` holds.
  CastToFp8 result;
  float* amaxes;  // [S] out: the amax of each row of the result
  // [S] out. The forward pass writes each row's largest derivative: the amax of x's gradient is at most that
  // of grad_y times this. The backward pass writes the gradient of `scales`. Both are 0 from row
  // *result.valid_rows on, as the amaxes are.
  float* row_stats;
  // [S, F] out, optional: the backward pass recomputes the forward result here. It may alias `grad_y`.
  Matrix y;
};
TIGON_KERNEL(SwigluToFp8);

// A dense MLP's SwiGLU, or with `grad_y` its gradient, where that is not a GEMM's epilogue. Its rows are too
// wide for SwigluToFp8, so it records their amaxes for a later cast. All matrices are aligned bf16.
struct SwigluWithAmax {
  Matrix x;       // [T, 2F]
  Matrix grad_y;  // [T, F] optional
  Matrix out;     // [T, F], or [T, 2F] for the gradient
  float* amaxes;  // [T] out
  Matrix y;       // as in SwigluToFp8
};
TIGON_KERNEL(SwigluWithAmax);

// Returns the shared memory that a tile needs. Each row takes its values and two amaxes.
constexpr int64_t swiglu_tile_bytes(int64_t cols) {
  return kFp8TileRows * (cols * 2 + 2 * int64_t{sizeof(float)});
}

inline bool tile_fits_in_shared_memory(const Gpu* gpu, int64_t cols) {
  return gpu != nullptr && swiglu_tile_bytes(cols) <= gpu->capabilities.shared_bytes;
}

}  // namespace tigon
