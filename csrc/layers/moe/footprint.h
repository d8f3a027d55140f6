// The memory that the MoE block saves and allocates.
#pragma once

#include "kernels/expert_sort/expert_sort.h"
#include "layers/dense_footprint.h"

namespace tigon {

// Each token takes `top_k` slots, and each expert's slots are padded.
inline int64_t expert_slots(const LayerShape& layer) {
  return slots_for(layer.output_rows() * layer.top_k, layer.experts);
}

// Returns the bytes of the routing weights and the plan.
inline int64_t routing_bytes(const LayerShape& layer) {
  if (layer.experts == 0) return 0;
  return 2 * ((layer.output_rows() + layer.received_rows) * layer.top_k + expert_slots(layer)) * kWordBytes;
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
