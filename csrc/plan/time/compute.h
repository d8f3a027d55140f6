// How long a rank's kernels take. The constants are fitted to an H100; other GPUs scale by their peaks.
#pragma once

#include "plan/fp8_cache.h"
#include "plan/parts.h"

namespace tigon {

// The forward and backward pass of one micro-batch, whose `step` has all the rank's blocks.
Seconds pass_seconds(const Job& job, const Layout& layout, const RankParameters& parameters,
                     const StepShape& step, const ActivationPlan& plan, const Fp8Cache& fp8_cache);

// Whether CUDA graphs replay a stack of this shape.
bool uses_cuda_graphs(const Job& job, const Layout& layout, const StackShape& shape,
                      const Matrices& matrices);

// Gradient clipping, AdamW, and refreshing the weights' FP8 copies.
double update_seconds(const Job& job, const RankParameters& parameters, const Fp8Cache& fp8_cache,
                      bool is_offloaded);

}  // namespace tigon
