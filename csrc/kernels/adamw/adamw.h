// Gradient clipping and AdamW over many dense tensors. The spans are in host memory; what they point to is
// not.
#pragma once

#include <span>

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int64_t kOptimizerChunk = 32768;

// norm = the L2 norm of all gradients together.
struct GradientNorm {
  std::span<const Matrix> gradients;  // each [1, n]
  float* scratch;                     // one value for each started kOptimizerChunk of each gradient
  float* norm;                        // out
};
TIGON_KERNEL(GradientNorm);

struct AdamwTensor {
  void* parameter;
  void* gradient;
  void* first_moment;
  void* second_moment;
  float* master;       // optional: the fp32 value that `parameter` is rounded from
  int16_t* remainder;  // optional, in place of that for bf16: the master's bits less the parameter's
  int32_t* step;       // the updates so far, which the kernel advances
  int64_t size;
  float learning_rate;
  float weight_decay;
  uint32_t seed;
  DType parameter_dtype;
  DType state_dtype;  // of the gradient and both moments
};

// A matrix whose new values also go to its FP8 copy, which saves reading them again. The copy's fields are
// those of ToFp8 (kernels/fp8/fp8.h). All of the tensor starts on 16 bytes, and its sides are multiples
// of 16.
struct CopiedTensor : AdamwTensor {
  int64_t cols;
  const float* peaks;
  int64_t rows_per_peak;
  uint8_t* rows;
  uint8_t* slabs;
  float* patch_peaks;
};

struct AdamwSettings {
  float one_minus_beta1;  // The complements, because 0.999 in fp32 is already 1e-5 off in 1 - beta.
  float one_minus_beta2;
  float epsilon;
  float max_norm;     // 0 turns clipping off
  const float* norm;  // on the device. If it is not finite, nothing changes.
};

// torch.optim.AdamW's update on gradients scaled by min(1, max_norm / (norm + 1e-6)).
// bf16 moments, and bf16 parameters without a master, are rounded stochastically, so updates smaller than
// their spacing survive on average. The noise depends only on the seed, the step and the element. Moves 14
// bytes an element in pure bf16, 30 with a master, and 28 with a remainder. From either, bf16 is rounded to
// nearest with ties away from zero, so that every remainder fits in 16 bits.
struct AdamwStep {
  std::span<const AdamwTensor> tensors;
  AdamwSettings settings;
  std::span<const CopiedTensor> copied;  // Their copies are written even if nothing changes.
};
TIGON_KERNEL(AdamwStep);

}  // namespace tigon
