// Chooses the kernels that run the gated delta rule's recurrence.
#pragma once

#include "kernels/delta/delta.h"
#include "layers/call.h"

namespace tigon {

// Returns the dtype in which the recurrence takes its inputs: bf16 on tensor cores, and fp32 otherwise.
DType recurrence_dtype(const Call& call, const DeltaShape& shape, DType activations);

// The saved tensors that the backward pass would otherwise recompute. Only the tensor-core kernels save any.
using RecurrenceSaved = std::vector<Tensor>;

RecurrenceSaved run_recurrence(const Call& call, const DeltaInputs& inputs, const Matrix& o,
                               const Values<float>& states, bool save_states);

struct RecurrenceGradients {
  Array qkv;
  Array gates;
};
RecurrenceGradients run_recurrence_backward(const Call& call, const DeltaInputs& inputs,
                                            RecurrenceSaved saved, const Matrix& grad_o);

}  // namespace tigon
