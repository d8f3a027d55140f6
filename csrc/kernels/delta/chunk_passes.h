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
void run_passes(const ChunkedDeltaRule& op, int multiprocessors, const Launch& launch) {
  const DeltaInputs& inputs = op.inputs;
  auto* records = static_cast<Record*>(op.notes.records);
  launch(MakeRecords<Simt>{inputs, records});
  const auto scan = [&]<Pass kPass>(std::integral_constant<Pass, kPass>) {
    launch(Scan<Simt, kPass>{inputs, records, spans_for(inputs, multiprocessors),
                             values_of(inputs.mixed, inputs.shape), op.o, op.notes.errors, op.notes.states,
                             op.states});
  };
  if (!op.notes.errors.present()) return scan(std::integral_constant<Pass, Pass::outputs>{});
  if (!op.o.present()) return scan(std::integral_constant<Pass, Pass::replay>{});
  scan(std::integral_constant<Pass, Pass::both>{});
}

template <class Simt, class Launch>
void run_passes(const ChunkedDeltaRuleBackward& op, int multiprocessors, const Launch& launch) {
  const DeltaInputs& inputs = op.inputs;
  launch(Scan<Simt, Pass::gradients>{.inputs = inputs,
                                     .records = static_cast<const Record*>(op.notes.records),
                                     .spans = spans_for(inputs, multiprocessors),
                                     .source = op.grad_o,
                                     .noted = values_of(op.grad_mixed, inputs.shape),
                                     .seams = op.grad_states});
  launch(ChunkGradients<Simt>{op});
}

}  // namespace tigon::delta
