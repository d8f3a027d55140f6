// The order of the tensor-core kernels. `launch(kernel)` runs kernel(shared, block) on its kThreads threads,
// for each of its blocks().
#pragma once

#include "kernels/delta/chunk_gradients.h"

namespace tigon::delta {

// Enough spans for a few waves of blocks, so that the last wave wastes little.
inline int spans_for(const DeltaInputs& inputs, int multiprocessors) {
  constexpr int64_t kWaves = 4;
  const int64_t wanted = ceil_div(kWaves * multiprocessors, int64_t{inputs.shape.heads} * kSlices);
  return static_cast<int>(smaller(wanted, smaller(inputs.chunks.samples, inputs.chunks.slots)));
}

inline Matrix values_of(const Matrix& mixed, const DeltaShape& shape) {
  return mixed.block(0, mixed.cols - shape.value_width(), mixed.rows, shape.value_width());
}

template <class Simt, class Launch>
void run_passes(const HopperDeltaRule& op, int multiprocessors, const Launch& launch) {
  const DeltaInputs& inputs = op.inputs;
  auto* records = static_cast<Record*>(op.records);
  launch(MakeRecords<Simt>{inputs, records});
  launch(Scan<Simt, Pass::outputs>{.inputs = inputs,
                                   .records = records,
                                   .spans = spans_for(inputs, multiprocessors),
                                   .source = values_of(inputs.mixed, inputs.shape),
                                   .target = op.o,
                                   .finals = op.states});
}

template <class Simt, class Launch>
void run_passes(const HopperDeltaRuleBackward& op, int multiprocessors, const Launch& launch) {
  const DeltaInputs& inputs = op.inputs;
  auto* records = static_cast<Record*>(op.records);
  const int spans = spans_for(inputs, multiprocessors);
  launch(MakeRecords<Simt>{inputs, records});
  launch(Scan<Simt, Pass::replay>{inputs, records, spans, values_of(inputs.mixed, inputs.shape), op.errors,
                                  op.states});
  launch(Scan<Simt, Pass::gradients>{inputs, records, spans, op.grad_o,
                                     values_of(op.grad_mixed, inputs.shape), op.grad_states});
  launch(ChunkGradients<Simt>{op});
}

}  // namespace tigon::delta
