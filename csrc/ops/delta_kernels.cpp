#include "ops/delta_kernels.h"

#include "kernels/delta/hopper.h"

namespace tigon {
namespace {

bool uses_tensor_cores(const DeltaInputs& inputs) { return inputs.mixed.dtype == DType::bf16; }

template <class Op>
void run_with_records([[maybe_unused]] const Call& call, [[maybe_unused]] Op op) {
#ifdef TIGON_WITH_CUDA
  const Tensor records =
      call.empty({op.inputs.chunks.slots, op.inputs.shape.heads, kDeltaRecordBytes}, ScalarType::Byte);
  op.records = records.data_ptr();
  run(op, *call.gpu());
#endif
}

}  // namespace

DType recurrence_dtype(const Call& call, const DeltaShape& shape, DType activations) {
  const bool suits_hopper = call.gpu() != nullptr && call.gpu()->hopper && activations == DType::bf16 &&
                            shape.key_size == kHopperDeltaSize && shape.value_size == kHopperDeltaSize;
  return suits_hopper ? DType::bf16 : DType::f32;
}

void run_recurrence(const Call& call, const DeltaInputs& inputs, const Matrix& o,
                    const Values<float>& states) {
  if (!uses_tensor_cores(inputs)) return call.launch(DeltaRule{inputs, o, states.data});
  if (states.owner) fill_zero(*states.owner);
  run_with_records(call, HopperDeltaRule{inputs, o, states.data});
}

RecurrenceGradients run_recurrence_backward(const Call& call, const DeltaInputs& inputs,
                                            const Matrix& grad_o) {
  const DeltaShape& shape = inputs.shape;
  const int64_t tokens = grad_o.rows;
  const int64_t seams = tokens / kChunkRows;
  const DType dtype = inputs.mixed.dtype;
  const auto at_seams = [&] {
    if (uses_tensor_cores(inputs)) return call.empty(seams * shape.value_width(), shape.key_size, dtype);
    return call.empty(seams * shape.heads, int64_t{shape.key_size} * shape.value_size, dtype);
  };
  RecurrenceGradients grads{call.empty(tokens, shape.channels(), dtype),
                            call.empty(tokens, inputs.gates.cols, DType::f32)};
  const Array errors = call.empty(tokens, shape.value_width(), dtype);
  const Array states = at_seams();
  const Array grad_states = at_seams();
  if (uses_tensor_cores(inputs)) {
    run_with_records(
        call, HopperDeltaRuleBackward{inputs, grad_o, grads.mixed, grads.gates, errors, states, grad_states});
    return grads;
  }
  const Array history = call.empty(tokens, int64_t{shape.key_heads} * shape.value_size, dtype);
  call.launch(
      DeltaRuleBackward{inputs, grad_o, grads.mixed, grads.gates, errors, history, states, grad_states});
  return grads;
}

}  // namespace tigon
