#pragma once

#include "kernels/delta/gates.h"
#include "kernels/delta/mix.h"
#include "kernels/delta/recurrence.h"

namespace tigon::delta {

struct CutChunk {
  CutChunks op;

  TIGON_INLINE void operator()(int64_t slot, int64_t /*col*/) const {
    const int number = static_cast<int>(slot);
    Chunk chunk{};
    int count = 0;
    if (op.chunks.cu_seqlens == nullptr) {
      chunk = {.first = number, .sample = number, .start = number, .end = number + 1};
      count = static_cast<int>(op.chunks.samples);
    } else {
      for (int sample = 0; sample < op.chunks.samples; ++sample) {
        const int start = op.chunks.cu_seqlens[sample];
        const int end = op.chunks.cu_seqlens[sample + 1];
        const int own = static_cast<int>(ceil_div(end - start, kChunkRows));
        if (count <= number && number < count + own)
          chunk = {
              .first = start + (number - count) * kChunkRows, .sample = sample, .start = start, .end = end};
        count += own;
      }
    }
    op.chunks.table[slot] = chunk;
    if (slot == 0) *op.chunks.used = count;
  }
};

// Calls body(team, item) for `heads` items of each slot.
template <class Backend, class Body>
void for_each_head(const Backend& backend, const Chunks& chunks, int64_t heads, int64_t size,
                   const Body& body) {
  for_each_row(backend, chunks.slots * heads, kChunkRows * size, body);
}

template <class Backend, class Body>
void for_each_column(const Backend& backend, const DeltaInputs& inputs, const Body& body) {
  for_each_row(backend, inputs.chunks.samples * inputs.shape.value_width(),
               int64_t{kChunkRows} * inputs.shape.key_size, body);
}

template <class Backend>
void run_loops(const CutChunks& op, const Backend& backend) {
  for_each_pack<1>(backend, op.chunks.slots, 1, CutChunk{op});
}

template <class Backend>
void run_loops(const DeltaMix& op, const Backend& backend) {
  const auto mix = [&]<class Heads>(Heads) {
    for_each_head(backend, op.chunks, mixed_heads(op.shape), op.shape.key_size, MixChunk<Heads>{op});
  };
  op.recent.present() ? mix(AnyHeads{}) : with_heads(op.shape, {op.x, op.mixed}, mix);
}

template <class Backend>
void run_loops(const DeltaMixBackward& op, const Backend& backend) {
  with_heads(op.shape, {op.x, op.grad_mixed, op.grad_x}, [&]<class Heads>(Heads) {
    for_each_head(backend, op.chunks, mixed_heads(op.shape), op.shape.key_size, MixChunkBackward<Heads>{op});
  });
}

template <class Backend>
void run_loops(const DeltaGates& op, const Backend& backend) {
  for_each_pack<1>(backend, op.logits.rows, op.log_rate.cols, GatePair{op});
}

template <class Backend>
void run_loops(const DeltaGatesBackward& op, const Backend& backend) {
  for_each_head(backend, op.chunks, op.log_rate.cols, 2, GateChunkBackward{op});
}

template <class Backend>
void run_loops(const GatedNorm& op, const Backend& backend) {
  with_heads(op.shape, {op.o, op.z, op.y}, [&]<class Heads>(Heads) {
    for_each_head(backend, op.chunks, op.shape.heads, op.shape.value_size, NormChunk<Heads>{op});
  });
}

template <class Backend>
void run_loops(const GatedNormBackward& op, const Backend& backend) {
  const GatedNorm& norm = op.forward;
  with_heads(norm.shape, {norm.o, norm.z, op.grad_y, op.grad_o, op.grad_z}, [&]<class Heads>(Heads) {
    for_each_head(backend, norm.chunks, norm.shape.heads, norm.shape.value_size,
                  NormChunkBackward<Heads>{op});
  });
}

template <class Backend>
void run_loops(const DeltaRule& op, const Backend& backend) {
  for_each_column(backend, op.inputs, CarryColumn{.inputs = op.inputs, .o = op.o, .finals = op.states});
}

template <class Backend>
void run_loops(const DeltaRuleBackward& op, const Backend& backend) {
  for_each_column(
      backend, op.inputs,
      CarryColumn{.inputs = op.inputs, .errors = op.errors, .seams = static_cast<float*>(op.states.data)});
  for_each_column(backend, op.inputs, CarryColumnBack{op});
  for_each_head(backend, op.inputs.chunks, op.inputs.shape.key_heads, op.states.cols, ChunkRowGradients{op});
}

template <class Backend>
void run_loops(const DeltaStep& op, const Backend& backend) {
  for_each_pack<1>(backend, op.o.rows, op.o.cols, StepColumn{op});
}

}  // namespace tigon::delta
