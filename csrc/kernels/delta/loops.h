#pragma once

#include "kernels/delta/conv.h"
#include "kernels/delta/gates.h"
#include "kernels/delta/recurrence.h"

namespace tigon::delta {

struct ChunkTableEntry {
  BuildChunkTable op;

  TIGON_INLINE void operator()(int64_t slot, int64_t /*col*/) const {
    const int chunk_index = static_cast<int>(slot);
    Chunk chunk{};
    int count = 0;
    if (op.chunks.cu_seqlens == nullptr) {
      chunk = {
          .first_row = chunk_index, .seq = chunk_index, .seq_start = chunk_index, .seq_end = chunk_index + 1};
      count = static_cast<int>(op.chunks.num_seqs);
    } else {
      for (int seq = 0; seq < op.chunks.num_seqs; ++seq) {
        const int start = op.chunks.cu_seqlens[seq];
        const int end = op.chunks.cu_seqlens[seq + 1];
        const int seq_chunks = static_cast<int>(ceil_div(end - start, kChunkRows));
        if (count <= chunk_index && chunk_index < count + seq_chunks)
          chunk = {.first_row = start + (chunk_index - count) * kChunkRows,
                   .seq = seq,
                   .seq_start = start,
                   .seq_end = end};
        count += seq_chunks;
      }
    }
    op.chunks.table[slot] = chunk;
    if (slot == 0) *op.chunks.num_chunks = count;
  }
};

// Calls body(team, item) for `heads` items of each entry of the chunk table.
template <class Backend, class Body>
void for_each_head(const Backend& backend, const Chunks& chunks, int64_t heads, int64_t dim,
                   const Body& body) {
  for_each_row(backend, chunks.capacity * heads, kChunkRows * dim, body);
}

template <class Body>
struct ItemsFrom {
  int64_t first;
  Body body;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    body(team, first + item);
  }
};

template <class Backend, class Body>
void for_each_column(const Backend& backend, const DeltaInputs& inputs, const Body& body,
                     bool in_reverse = false) {
  const int64_t width = inputs.shape.value_width();
  inputs.forks.for_each_level(inputs.chunks.num_seqs, in_reverse, [&](Forks::Range seqs) {
    for_each_row(backend, (seqs.end - seqs.begin) * width, int64_t{kChunkRows} * inputs.shape.head_k_dim,
                 ItemsFrom<Body>{seqs.begin * width, body});
  });
}

template <class Backend>
void run_loops(const BuildChunkTable& op, const Backend& backend) {
  for_each_pack<1>(backend, op.chunks.capacity, 1, ChunkTableEntry{op});
}

template <class Backend>
void run_loops(const DeltaConv& op, const Backend& backend) {
  const auto convolve = [&]<class Config>(Config) {
    for_each_head(backend, op.chunks, qkv_heads(op.shape), op.shape.head_k_dim, ConvChunk<Config>{op});
  };
  op.conv_state.present() ? convolve(GenericConfig{}) : with_config(op.shape, {op.x, op.qkv}, convolve);
}

template <class Backend>
void run_loops(const DeltaConvBackward& op, const Backend& backend) {
  with_config(op.shape, {op.x, op.grad_qkv, op.grad_x}, [&]<class Config>(Config) {
    for_each_head(backend, op.chunks, qkv_heads(op.shape), op.shape.head_k_dim,
                  ConvChunkBackward<Config>{op});
  });
}

template <class Backend>
void run_loops(const DeltaGates& op, const Backend& backend) {
  for_each_pack<1>(backend, op.logits.rows, op.a_log.cols, GateElement{op});
}

template <class Backend>
void run_loops(const DeltaGatesBackward& op, const Backend& backend) {
  for_each_head(backend, op.chunks, op.a_log.cols, 2, GateChunkBackward{op});
}

template <class Backend>
void run_loops(const GatedNorm& op, const Backend& backend) {
  with_config(op.shape, {op.o, op.z, op.y}, [&]<class Config>(Config) {
    for_each_head(backend, op.chunks, op.shape.value_heads, op.shape.head_v_dim, GatedNormChunk<Config>{op});
  });
}

template <class Backend>
void run_loops(const GatedNormBackward& op, const Backend& backend) {
  const GatedNorm& norm = op.forward;
  with_config(norm.shape, {norm.o, norm.z, op.grad_y, op.grad_o, op.grad_z}, [&]<class Config>(Config) {
    for_each_head(backend, norm.chunks, norm.shape.value_heads, norm.shape.head_v_dim,
                  GatedNormChunkBackward<Config>{op});
  });
}

template <class Backend>
void run_loops(const DeltaRule& op, const Backend& backend) {
  for_each_column(backend, op.inputs,
                  RecurrentColumn{.inputs = op.inputs, .o = op.o, .final_states = op.states});
}

template <class Backend>
void run_loops(const DeltaRuleBackward& op, const Backend& backend) {
  for_each_column(
      backend, op.inputs,
      RecurrentColumn{
          .inputs = op.inputs, .v_new = op.v_new, .boundary_states = static_cast<float*>(op.states.data)});
  for_each_column(backend, op.inputs, RecurrentColumnBackward{op}, /*in_reverse=*/true);
  for_each_head(backend, op.inputs.chunks, op.inputs.shape.key_heads, op.states.cols, ChunkRowGradients{op});
}

template <class Backend>
void run_loops(const DeltaStep& op, const Backend& backend) {
  for_each_pack<1>(backend, op.o.rows, op.o.cols, DecodeColumn{op});
}

}  // namespace tigon::delta
