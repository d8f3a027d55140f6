// Chooses the kernels that run the gated delta rule's recurrence.
#pragma once

#include "kernels/delta/delta.h"
#include "ops/call.h"

namespace tigon {

// The dtype in which the recurrence takes its inputs. It is bf16 on tensor cores, and otherwise fp32.
DType recurrence_dtype(const Call& call, const DeltaShape& shape, DType activations);

// What the backward pass would otherwise find again. Only the tensor-core kernels leave any.
using RecurrenceNotes = std::vector<Tensor>;

RecurrenceNotes run_recurrence(const Call& call, const DeltaInputs& inputs, const Matrix& o,
                               const Values<float>& states, bool keeps);

struct RecurrenceGradients {
  Array mixed;
  Array gates;
};
RecurrenceGradients run_recurrence_backward(const Call& call, const DeltaInputs& inputs,
                                            RecurrenceNotes notes, const Matrix& grad_o);

}  // namespace tigon
