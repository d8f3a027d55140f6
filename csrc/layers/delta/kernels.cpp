#include "layers/delta/kernels.h"

#include "kernels/delta/chunked.h"

namespace tigon {
namespace {

bool uses_tensor_cores(const DeltaInputs& inputs) { return inputs.qkv.dtype == DType::bf16; }

template <class Op>
void run_on_tensor_cores([[maybe_unused]] const Call& call, [[maybe_unused]] const Op& op) {
#ifdef TIGON_WITH_CUDA
  run(op, *call.gpu());
#endif
}

int64_t max_boundaries(const DeltaInputs& inputs) { return inputs.qkv.rows / kChunkRows; }
int64_t boundary_state_rows(const DeltaInputs& inputs) {
  return max_boundaries(inputs) * inputs.shape.value_width();
}
int64_t factors_words(const DeltaInputs& inputs) { return inputs.shape.value_heads * kDeltaFactorsBytes / 4; }

RecurrenceSaved empty_saved(const Call& call, const DeltaInputs& inputs, bool for_backward) {
  RecurrenceSaved saved{call.empty({inputs.chunks.capacity, factors_words(inputs)}, ScalarType::Int)};
  if (!for_backward) return saved;
  saved.push_back(call.empty({inputs.qkv.rows, inputs.shape.value_width()}, ScalarType::BFloat16));
  saved.push_back(call.empty({boundary_state_rows(inputs), inputs.shape.head_k_dim}, ScalarType::BFloat16));
  return saved;
}

DeltaSaved view_of(const Call& call, const DeltaInputs& inputs, const RecurrenceSaved& saved) {
  call.require(saved[0].is_contiguous(), "the chunk factors must be contiguous");
  DeltaSaved view{
      call.values<int32_t>(saved[0], "the chunk factors", inputs.chunks.capacity * factors_words(inputs))
          .data};
  if (saved.size() == 1) return view;
  view.v_new = call.output(saved.at(1), "v_new", inputs.qkv.rows, inputs.shape.value_width());
  view.states = call.output(saved.at(2), "the states", boundary_state_rows(inputs), inputs.shape.head_k_dim);
  return view;
}

}  // namespace

DType recurrence_dtype(const Call& call, const DeltaShape& shape, DType activations) {
  const bool runs_in_chunks = call.gpu() != nullptr && activations == DType::bf16 &&
                              shape.head_k_dim == kChunkedDeltaHeadDim &&
                              shape.head_v_dim == kChunkedDeltaHeadDim;
  return runs_in_chunks ? DType::bf16 : DType::f32;
}

RecurrenceSaved run_recurrence(const Call& call, const DeltaInputs& inputs, const Matrix& o,
                               const Values<float>& states, bool save_states) {
  if (!uses_tensor_cores(inputs)) {
    call.launch(DeltaRule{inputs, o, states.data});
    return {};
  }
  if (states.owner) fill_zero(*states.owner);
  const RecurrenceSaved saved = empty_saved(call, inputs, save_states);
  run_on_tensor_cores(call, ChunkedDeltaRule{inputs, o, states.data, view_of(call, inputs, saved)});
  return save_states ? saved : RecurrenceSaved{};
}

RecurrenceGradients run_recurrence_backward(const Call& call, const DeltaInputs& inputs,
                                            RecurrenceSaved saved, const Matrix& grad_o) {
  const DeltaShape& shape = inputs.shape;
  const int64_t tokens = grad_o.rows;
  const DType dtype = inputs.qkv.dtype;
  RecurrenceGradients grads{call.empty(tokens, shape.channels(), dtype),
                            call.empty(tokens, inputs.gates.cols, DType::f32)};
  if (uses_tensor_cores(inputs)) {
    if (saved.empty()) saved = run_recurrence(call, inputs, {}, {}, /*save_states=*/true);
    const Array grad_states = call.empty(boundary_state_rows(inputs), shape.head_k_dim, dtype);
    run_on_tensor_cores(call, ChunkedDeltaRuleBackward{inputs, view_of(call, inputs, saved), grad_o,
                                                       grads.qkv, grads.gates, grad_states});
    return grads;
  }
  const auto empty_boundary_states = [&] {
    return call.empty(max_boundaries(inputs) * shape.value_heads,
                      int64_t{shape.head_k_dim} * shape.head_v_dim, dtype);
  };
  const Array v_new = call.empty(tokens, shape.value_width(), dtype);
  const Array states = empty_boundary_states();
  const Array grad_states = empty_boundary_states();
  const Array decayed_states = call.empty(tokens, int64_t{shape.key_heads} * shape.head_v_dim, dtype);
  call.launch(
      DeltaRuleBackward{inputs, grad_o, grads.qkv, grads.gates, v_new, decayed_states, states, grad_states});
  return grads;
}

}  // namespace tigon
