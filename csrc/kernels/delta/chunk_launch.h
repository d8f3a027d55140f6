// The launch order of the chunkwise kernels. `launch(kernel)` must run kernel(shared, block) on kThreads
// threads for each of kernel.blocks().
#pragma once

#include "kernels/delta/chunk_gradients.h"

namespace tigon::delta {

// Returns enough spans for a few waves of thread blocks, so that the last wave wastes little.
inline int spans_for(const DeltaInputs& inputs, Forks::Range seqs, int multiprocessors) {
  constexpr int64_t kWaves = 4;
  const int64_t wanted = ceil_div(kWaves * multiprocessors, int64_t{inputs.shape.value_heads} * kSlices);
  return static_cast<int>(smaller(wanted, smaller<int64_t>(seqs.end - seqs.begin, inputs.chunks.capacity)));
}

inline Matrix values_of(const Matrix& qkv, const DeltaShape& shape) {
  return qkv.block(0, qkv.cols - shape.value_width(), qkv.rows, shape.value_width());
}

template <class Simt, class Launch>
void launch_chunked(const ChunkedDeltaRule& op, int multiprocessors, const Launch& launch) {
  const DeltaInputs& inputs = op.inputs;
  auto* factors = static_cast<ChunkFactors*>(op.saved.factors);
  launch(PrepareChunk<Simt>{inputs, factors});
  const auto scan = [&]<ScanMode kMode>(std::integral_constant<ScanMode, kMode>) {
    inputs.forks.for_each_level(inputs.chunks.num_seqs, /*in_reverse=*/false, [&](Forks::Range seqs) {
      launch(ChunkScan<Simt, kMode>{inputs, factors, seqs, spans_for(inputs, seqs, multiprocessors),
                                    values_of(inputs.qkv, inputs.shape), op.o, op.saved.v_new,
                                    op.saved.states, op.states});
    });
  };
  if (!op.saved.v_new.present()) return scan(std::integral_constant<ScanMode, ScanMode::outputs>{});
  if (!op.o.present()) return scan(std::integral_constant<ScanMode, ScanMode::recompute>{});
  scan(std::integral_constant<ScanMode, ScanMode::both>{});
}

template <class Simt, class Launch>
void launch_chunked(const ChunkedDeltaRuleBackward& op, int multiprocessors, const Launch& launch) {
  const DeltaInputs& inputs = op.inputs;
  inputs.forks.for_each_level(inputs.chunks.num_seqs, /*in_reverse=*/true, [&](Forks::Range seqs) {
    launch(ChunkScan<Simt, ScanMode::gradients>{
        .inputs = inputs,
        .all_factors = static_cast<const ChunkFactors*>(op.saved.factors),
        .seqs = seqs,
        .spans = spans_for(inputs, seqs, multiprocessors),
        .source = op.grad_o,
        .saved = values_of(op.grad_qkv, inputs.shape),
        .boundary_states = op.grad_states});
  });
  launch(ChunkGradients<Simt>{op});
}

}  // namespace tigon::delta
