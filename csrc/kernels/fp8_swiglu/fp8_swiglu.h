// The experts' SwiGLU and its gradient, straight into FP8 (kernels/fp8/fp8.h). A product's epilogue cannot do
// that, since it sees only a part of each row, and a row's scale depends on all of it.
#pragma once

#include "kernels/fp8/fp8.h"

namespace tigon {

// Forward, the result is scales * SwiGLU(x). With `grad_y`, it is x's gradient, whose slabs are folded.
// S is a multiple of 16, and all matrices have one dtype, which on a GPU is bf16.
struct SwigluToFp8 {
  Matrix x;             // [S, 2F]
  const float* scales;  // [S]
  Matrix grad_y;        // [S, F]
  // The result's shape, and where its codes go. Its values are optional where `holds_a_slab` says so.
  ToFp8 result;
  float* peaks;  // [S] out: the result's
  // [S] out. Forward, a row's steepness: its gradient's peak is at most grad_y's times this. Backward, the
  // scale's gradient. Both are 0 from *result.live on, as the peaks are.
  float* row_figures;
  Matrix y;  // [S, F] out, optional: backward, the forward result again. It may be `grad_y`.
};
TIGON_KERNEL(SwigluToFp8);

// Of shared memory: for each row, its values and two peaks.
constexpr int64_t slab_bytes(int64_t cols) { return kSlabRows * (cols * 2 + 2 * int64_t{sizeof(float)}); }

inline bool holds_a_slab(const Gpu* gpu, int64_t cols) {
  return gpu != nullptr && slab_bytes(cols) <= gpu->capabilities.shared_bytes;
}

}  // namespace tigon
