#include "ops/delta_kernels.h"

namespace tigon {

DType recurrence_dtype(const Call& /*call*/, const DeltaShape& /*shape*/, DType /*activations*/) {
  return DType::f32;
}

void run_recurrence(const Call& call, const DeltaInputs& inputs, const Matrix& o,
                    const Values<float>& states) {
  call.launch(DeltaRule{inputs, o, states.data});
}

RecurrenceGradients run_recurrence_backward(const Call& call, const DeltaInputs& inputs,
                                            const Matrix& grad_o) {
  const DeltaShape& shape = inputs.shape;
  const int64_t tokens = grad_o.rows;
  const DType dtype = inputs.mixed.dtype;
  const auto at_seams = [&] {
    return call.empty(tokens / kChunkRows * shape.heads, int64_t{shape.key_size} * shape.value_size, dtype);
  };
  RecurrenceGradients grads{call.empty(tokens, shape.channels(), dtype),
                            call.empty(tokens, inputs.gates.cols, DType::f32)};
  const Array errors = call.empty(tokens, shape.value_width(), dtype);
  const Array states = at_seams();
  const Array grad_states = at_seams();
  const Array history = call.empty(tokens, int64_t{shape.key_heads} * shape.value_size, dtype);
  call.launch(
      DeltaRuleBackward{inputs, grad_o, grads.mixed, grads.gates, errors, history, states, grad_states});
  return grads;
}

}  // namespace tigon
