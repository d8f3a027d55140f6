// The memory that the MoE block saves and allocates.
#pragma once

#include "kernels/expert_sort/expert_sort.h"
#include "layers/dense_footprint.h"

namespace tigon {

// So many chunks of all-gathered tokens share one wgrad GEMM, as in parallel/token_gather.py.
constexpr int64_t kChunksPerWgrad = 3;

// The rows that the experts take at once.
inline int64_t expert_rows(const LayerShape& layer) {
  return layer.gather_chunks > 0 ? ceil_div(layer.rows + layer.received_rows, layer.gather_chunks)
                                 : layer.output_rows();
}

// Each token takes `top_k` slots, and each expert's slots are padded.
inline int64_t expert_slots(const LayerShape& layer) {
  return slots_for(expert_rows(layer) * layer.top_k, layer.experts);
}

// Returns the bytes of the routing weights and the plan.
inline int64_t routing_bytes(const LayerShape& layer) {
  if (layer.experts == 0) return 0;
  const int64_t slots = expert_slots(layer) * larger<int64_t>(1, layer.gather_chunks);
  return 2 * ((layer.output_rows() + layer.received_rows) * layer.top_k + slots) * kWordBytes;
}

inline int64_t shared_expert_bytes(const LayerShape& layer) {
  if (layer.shared_width == 0) return 0;
  const int64_t rows = layer.output_rows();
  // In a split layer the activation is an operator of its own, whose output the down projection saves.
  const bool saves_activated = layer.is_split && !layer.mixer_saves_fp8_inputs();
  const int64_t fp8_inputs =
      fp8_input_bytes(layer, rows, layer.width) + fp8_input_bytes(layer, rows, layer.shared_width);
  return layer.bytes(rows * layer.shared_width * (saves_activated ? 3 : 2)) + rows * kWordBytes +
         (layer.mixer_in_fp8 ? fp8_inputs : 0);
}

// What the backward pass over all-gathered tokens allocates, whatever the routing is. It always recomputes
// the pre-activation, and gathers the tokens again unless they were saved.
inline Footprint gathered_experts_footprint(const LayerShape& layer, bool recomputes) {
  const int64_t slots = expert_slots(layer);
  const int64_t wide = layer.first_gemm_width();
  const int64_t chunk = layer.bytes(expert_rows(layer) * layer.width);
  const int64_t chunks = smaller(layer.gather_chunks, kChunksPerWgrad);
  // Two more chunks are on their way in, and the gradients of `chunks` on their way out.
  const int64_t buffers = ((recomputes ? 2 : 1) * smaller(layer.gather_chunks, chunks + 2) + chunks) * chunk;

  // What a chunk leaves for the wgrad GEMMs, and the most that it needs beside that.
  int64_t operands = layer.bytes(slots * (wide + layer.inner_width));
  int64_t working = layer.bytes(slots * larger(wide, layer.width));
  if (layer.mlp_in_fp8) {
    operands = slots * (wide + layer.inner_width + 2 * layer.width);
    working = larger(working, layer.bytes(slots * (wide + layer.inner_width))) + slots * wide + chunk;
  } else if (layer.element_bytes != 2 || layer.inner_width % 64 != 0) {
    working += layer.bytes(slots * layer.width);  // The tokens are copied into their slots.
  }
  return {recomputes ? 0 : layer.gather_chunks * chunk,
          buffers + (layer.mlp_trains ? chunks : 1) * operands + working};
}

inline Footprint moe_footprint(const LayerShape& layer, bool recomputes) {
  const int64_t rows = layer.output_rows();
  const int64_t slots = expert_slots(layer);
  // MXFP8 leaves each expert room to fill the last tile of its columnwise operands.
  const int64_t columnwise_rows = slots + (layer.is_mxfp8 ? layer.experts * kMxTile : 0);
  const int64_t wide = layer.first_gemm_width();
  const int64_t pre_activation = layer.bytes(slots * wide);
  const int64_t routed = layer.bytes(slots * layer.width);
  const int64_t received = layer.bytes(layer.received_rows * layer.width);

  const int64_t normed = layer.mlp_trains || layer.is_split ? layer.width : 0;
  const int64_t saved = norm_bytes(layer, rows) + layer.bytes(rows * (normed + layer.experts)) +
                        rows * layer.top_k * kWordBytes + routing_bytes(layer) + shared_expert_bytes(layer);
  if (layer.gather_chunks > 0) {
    const Footprint experts = gathered_experts_footprint(layer, recomputes);
    return {saved + experts.saved, experts.working};
  }
  int64_t activations = pre_activation + received;
  if (layer.mlp_in_fp8) {
    activations += fp8_input_bytes(layer, columnwise_rows, layer.inner_width);
    activations += layer.is_mxfp8 ? 0 : slots * kWordBytes;  // the bounds on SwiGLU's derivative
  }

  const bool gathers = layer.mlp_in_fp8 ? !layer.emulates_fp8 && !layer.is_mxfp8 : layer.element_bytes == 2;
  const bool reads_tokens_in_place = gathers && layer.inner_width % 64 == 0;
  int64_t working = pre_activation + routed +
                    layer.bytes(reads_tokens_in_place ? rows * layer.width : slots * layer.inner_width);
  // torch's grouped GEMM needs the tokens copied into expert order, and writes a wgrad to a buffer.
  if (layer.kernel_path == KernelPath::library && !layer.mlp_in_fp8)
    working += routed + layer.bytes(layer.experts * layer.width * wide);
  // Dispatched tokens and their gradients each have a send and a receive buffer, of which one is saved.
  working += 3 * received;
  working += fp8_working_bytes(layer, slots, layer.experts, columnwise_rows * (wide + 2 * layer.width));
  return recomputes ? Footprint{saved, activations + working} : Footprint{saved + activations, working};
}

}  // namespace tigon
