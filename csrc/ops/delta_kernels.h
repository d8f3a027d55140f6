// Chooses the kernels of the delta rule's recurrence, and gives them their scratch.
#pragma once

#include "kernels/delta/delta.h"
#include "ops/call.h"

namespace tigon {

// The dtype in which the recurrence takes q, k, v and its output's gradient. It decides the kernels.
DType recurrence_dtype(const Call& call, const DeltaShape& shape, DType activations);

// `states` is optional.
void run_recurrence(const Call& call, const DeltaInputs& inputs, const Matrix& o,
                    const Values<float>& states);

struct RecurrenceGradients {
  Array mixed;
  Array gates;
};

RecurrenceGradients run_recurrence_backward(const Call& call, const DeltaInputs& inputs,
                                            const Matrix& grad_o);

}  // namespace tigon
