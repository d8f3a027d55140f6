// RMSNorm and LayerNorm over T rows of width D, with an optional residual add in front:
//   sum  = x + delta                     rounded to sum's dtype; x itself without a delta
//   mean = mean_d(sum) if centered (LayerNorm), else 0
//   rstd = 1 / sqrt(mean_d((sum - mean)^2) + eps)
//   y    = (sum - mean) * rstd * (offset + weight) + bias      in fp32, rounded once
// Dtypes may differ, as under autocast. On a GPU, D is at most 32,768, or 4,096 unless it is a multiple of 8.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

struct alignas(8) RowMoments {
  float mean;
  float rstd;
};

// The memory traffic is two [T, D] matrices, or four with a delta.
struct NormForward {
  Matrix x;       // [T, D]
  Matrix delta;   // [T, D] optional
  Matrix weight;  // [1, D]
  Matrix bias;    // [1, D] optional
  float eps;
  bool centered;
  Matrix sum;           // [T, D] out, with a delta
  Matrix y;             // [T, D] out
  RowMoments* moments;  // [T] out
  float offset = 0;
  // Without a delta, the kernel can also quantize y to rowwise FP8, exactly as kernels/fp8 would. `y` may
  // then have a dtype and no data.
  uint8_t* fp8_data = nullptr;
  float* amaxes = nullptr;
};
TIGON_KERNEL(NormForward);

// The backward kernel can also recompute y, so that no layer has to save it. `y` may alias `grad_y`. The
// memory traffic is three [T, D] matrices, and one more each for grad_sum and y.
struct NormBackward {
  Matrix sum;       // [T, D]
  Matrix grad_y;    // [T, D]
  Matrix grad_sum;  // [T, D] optional: the residual's gradient, which is added to grad_x
  Matrix weight;
  Matrix bias;
  const RowMoments* moments;
  bool centered;
  Matrix grad_x;    // [T, D] out
  Matrix y;         // [T, D] out, optional
  Matrix partials;  // [P, D] fp32 out, or [P, 2D] if centered: column sums give [grad_weight | grad_bias]
  float offset = 0;
};
TIGON_KERNEL(NormBackward);

// Returns the number P of rows in `partials` with which the kernel runs fastest.
int64_t norm_partial_rows(const NormBackward& op, const Cpu& cpu);
int64_t norm_partial_rows(const NormBackward& op, const Gpu& gpu);

}  // namespace tigon
