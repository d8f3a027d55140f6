#include "ops/delta/kernels.h"

#include "kernels/delta/chunked.h"

namespace tigon {
namespace {

bool uses_tensor_cores(const DeltaInputs& inputs) { return inputs.mixed.dtype == DType::bf16; }

template <class Op>
void run_on_tensor_cores([[maybe_unused]] const Call& call, [[maybe_unused]] const Op& op) {
#ifdef TIGON_WITH_CUDA
  run(op, *call.gpu());
#endif
}

int64_t seams_of(const DeltaInputs& inputs) { return inputs.mixed.rows / kChunkRows; }
int64_t seam_rows(const DeltaInputs& inputs) { return seams_of(inputs) * inputs.shape.value_width(); }
int64_t record_words(const DeltaInputs& inputs) { return inputs.shape.heads * kDeltaRecordBytes / 4; }

RecurrenceNotes empty_notes(const Call& call, const DeltaInputs& inputs, bool whole) {
  RecurrenceNotes notes{call.empty({inputs.chunks.slots, record_words(inputs)}, ScalarType::Int)};
  if (!whole) return notes;
  notes.push_back(call.empty({inputs.mixed.rows, inputs.shape.value_width()}, ScalarType::BFloat16));
  notes.push_back(call.empty({seam_rows(inputs), inputs.shape.key_size}, ScalarType::BFloat16));
  return notes;
}

DeltaNotes view_of(const Call& call, const DeltaInputs& inputs, const RecurrenceNotes& notes) {
  call.require(notes[0].is_contiguous(), "the records must be contiguous");
  DeltaNotes view{
      call.values<int32_t>(notes[0], "the records", inputs.chunks.slots * record_words(inputs)).data};
  if (notes.size() == 1) return view;
  view.errors = call.output(notes.at(1), "the errors", inputs.mixed.rows, inputs.shape.value_width());
  view.states = call.output(notes.at(2), "the states", seam_rows(inputs), inputs.shape.key_size);
  return view;
}

}  // namespace

DType recurrence_dtype(const Call& call, const DeltaShape& shape, DType activations) {
  const bool runs_in_chunks = call.gpu() != nullptr && activations == DType::bf16 &&
                              shape.key_size == kChunkedDeltaSize && shape.value_size == kChunkedDeltaSize;
  return runs_in_chunks ? DType::bf16 : DType::f32;
}

RecurrenceNotes run_recurrence(const Call& call, const DeltaInputs& inputs, const Matrix& o,
                               const Values<float>& states, bool keeps) {
  if (!uses_tensor_cores(inputs)) {
    call.launch(DeltaRule{inputs, o, states.data});
    return {};
  }
  if (states.owner) fill_zero(*states.owner);
  const RecurrenceNotes notes = empty_notes(call, inputs, keeps);
  run_on_tensor_cores(call, ChunkedDeltaRule{inputs, o, states.data, view_of(call, inputs, notes)});
  return keeps ? notes : RecurrenceNotes{};
}

RecurrenceGradients run_recurrence_backward(const Call& call, const DeltaInputs& inputs,
                                            RecurrenceNotes notes, const Matrix& grad_o) {
  const DeltaShape& shape = inputs.shape;
  const int64_t tokens = grad_o.rows;
  const DType dtype = inputs.mixed.dtype;
  RecurrenceGradients grads{call.empty(tokens, shape.channels(), dtype),
                            call.empty(tokens, inputs.gates.cols, DType::f32)};
  if (uses_tensor_cores(inputs)) {
    if (notes.empty()) notes = run_recurrence(call, inputs, {}, {}, /*keeps=*/true);
    const Array grad_states = call.empty(seam_rows(inputs), shape.key_size, dtype);
    run_on_tensor_cores(call, ChunkedDeltaRuleBackward{inputs, view_of(call, inputs, notes), grad_o,
                                                       grads.mixed, grads.gates, grad_states});
    return grads;
  }
  const auto at_seams = [&] {
    return call.empty(seams_of(inputs) * shape.heads, int64_t{shape.key_size} * shape.value_size, dtype);
  };
  const Array errors = call.empty(tokens, shape.value_width(), dtype);
  const Array states = at_seams();
  const Array grad_states = at_seams();
  const Array history = call.empty(tokens, int64_t{shape.key_heads} * shape.value_size, dtype);
  call.launch(
      DeltaRuleBackward{inputs, grad_o, grads.mixed, grads.gates, errors, history, states, grad_states});
  return grads;
}

}  // namespace tigon
