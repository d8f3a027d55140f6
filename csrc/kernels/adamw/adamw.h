// Gradient clipping and AdamW over many dense tensors. The spans are in host memory, and the tensors that
// they describe are on the device.
#pragma once

#include <span>

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int64_t kOptimizerChunk = 32768;

// Computes the L2 norm of all the gradients together.
struct GradientNorm {
  std::span<const Matrix> gradients;  // each [1, n]
  float* scratch;                     // one value for each whole or partial chunk of each gradient
  float* norm;                        // out
};
TIGON_KERNEL(GradientNorm);

struct AdamwTensor {
  void* parameter;
  void* gradient;
  void* first_moment;
  void* second_moment;
  float* master;       // optional: the fp32 value that `parameter` is rounded from
  int16_t* remainder;  // optional, replaces `master` for bf16: the master's bits minus the parameter's
  int32_t* step;       // the number of updates so far, which the kernel increments
  int64_t size;
  float learning_rate;
  float weight_decay;
  uint32_t seed;
  DType parameter_dtype;
  DType state_dtype;  // of the gradient and both moments
};

// A matrix whose updated values are also cast into its FP8 copy, which saves reading them again. The copy's
// fields are as in CastToFp8 (kernels/fp8/fp8.h). The parameter and its state are aligned to 16 bytes, and
// both of its dimensions are multiples of 16.
struct AdamwFp8Tensor : AdamwTensor {
  int64_t cols;
  const float* amaxes;
  int64_t rows_per_amax;
  uint8_t* rowwise;
  uint8_t* columnwise;  // optional
  float* fragment_amaxes;
};

struct AdamwSettings {
  // The betas are passed as 1 - beta, because rounding 0.999 to fp32 already puts an error of 1e-5 on that.
  float one_minus_beta1;
  float one_minus_beta2;
  float epsilon;
  float max_norm;     // 0 turns clipping off
  const float* norm;  // on the device. If it is not finite, the update is skipped.
};

// Applies torch.optim.AdamW's update to gradients that are scaled by min(1, max_norm / (norm + 1e-6)).
//
// bf16 moments, and bf16 parameters without a master, are rounded stochastically, so updates smaller than
// their spacing survive on average. The noise depends only on the seed, the step and the element. With a
// master or a remainder, a bf16 parameter is rounded to nearest with ties away from zero, so that every
// remainder fits in 16 bits.
//
// The kernel moves 14 bytes for each element in pure bf16, 30 with a master, and 28 with a remainder.
struct AdamwStep {
  std::span<const AdamwTensor> tensors;
  AdamwSettings settings;
  // The FP8 copies of these tensors are written even if the update is skipped.
  std::span<const AdamwFp8Tensor> with_fp8_copy;
};
TIGON_KERNEL(AdamwStep);

}  // namespace tigon
