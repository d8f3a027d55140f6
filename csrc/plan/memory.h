// The device memory that a micro-batch needs beyond weights, gradients and optimizer state. It follows what
// the operators in csrc/ops save and allocate.
#pragma once

#include <cstdint>
#include <vector>

#include "layers/spec.h"

namespace tigon {

enum class KernelPath : int32_t { portable, library, hopper };
constexpr Names<3> names_of(KernelPath) { return {"portable", "library", "hopper"}; }

// The text layers or the vision blocks, with a micro-batch's rows in them. Python gives the listed fields,
// and shape_on_rank derives the others.
struct StackShape {
  int64_t blocks = 0;  // those that the backward pass reaches
  int64_t width = 0;
  int64_t query_width = 0;
  int64_t key_width = 0;
  int64_t heads = 0;
  int64_t inner_width = 0;  // of the activation's output
  bool is_gated = false;
  int64_t experts = 0;
  int64_t top_k = 1;
  int64_t rows = 0;
  int64_t unread_rows = 0;      // those that a block drops after its mixer, as only the last text layer does
  int64_t attention_pairs = 0;  // of a query and a key
  int64_t received_rows = 0;    // the tokens that other ranks dispatch to the experts here
  int64_t gathered_rows = 0;    // the inputs that a block's tensor-parallel projections all-gather
  bool gates_attention = false;
  bool has_qk_norm = false;
  bool saves_moe_input = true;  // An MoE block needs its norm's output only if something in it trains.
  int64_t shared_width = 0;     // of the shared expert's activation
  int64_t lora_ranks = 0;       // summed over a block's projections that save their low-rank activations
  // Recurrent blocks run the delta rule in place of attention. Each block is counted as the stack's mean.
  int64_t recurrent_blocks = 0;
  int64_t recurrent_key_width = 0;
  int64_t recurrent_value_width = 0;
  int64_t recurrent_head_size = 0;  // of a key
  bool delta_on_tensor_cores = false;
  bool is_fp8 = false;
  bool saves_fp8_inputs = false;  // The projections save their inputs in FP8, for the wgrad GEMMs.
  bool is_mxfp8 = false;
  bool emulates_fp8 = false;
  bool experts_in_bf16 = false;  // The GPU has FP8 GEMMs, but no grouped ones.

  TIGON_FIELDS(blocks, width, query_width, key_width, heads, inner_width, is_gated, experts, top_k,
               gates_attention, has_qk_norm, shared_width, lora_ranks, recurrent_blocks, recurrent_key_width,
               recurrent_value_width, recurrent_head_size, delta_on_tensor_cores, is_fp8, saves_fp8_inputs,
               is_mxfp8, emulates_fp8, experts_in_bf16, saves_moe_input)

  int64_t output_rows() const { return rows - unread_rows; }
  // Whether the MLP, or the experts, run in FP8.
  bool mlp_in_fp8() const { return is_fp8 && !experts_in_bf16; }
  // The bytes of a value in one FP8 layout. MXFP8 adds a scale for each 32.
  double fp8_value_bytes() const { return is_mxfp8 ? 33.0 / 32 : 1; }
};

// A rank's part of the model, with one micro-batch in it.
struct StepShape {
  StackShape text;
  StackShape vision;
  int64_t element_bytes = 2;
  int64_t vocabulary = 0;
  int64_t labelled = 0;
  int64_t unread_rows = 0;  // those that the last layer drops
  int64_t logit_rows = 0;   // in one chunk of the loss
  bool head_trains = false;
  bool drops_unread_rows = false;  // The last layer may compute only the labelled rows after its mixer.
  int64_t patch_width = 0;
  int64_t mergers = 0;
  bool mergers_have_backward = false;
  KernelPath kernel_path = KernelPath::portable;
  int64_t in_flight = 1;  // micro-batches whose forward pass is done and backward pass is not

  TIGON_FIELDS(text, vision, element_bytes, vocabulary, head_trains, drops_unread_rows, patch_width, mergers,
               mergers_have_backward, kernel_path)

  bool on_hopper() const { return kernel_path == KernelPath::hopper; }
};

// The first text layers may offload what they save, in place of recomputation. Their copies queue up on the
// link to the host, and each layer's has the next `window` layers to hide behind.
struct EarlyOffload {
  int64_t blocks = 0;
  int64_t window = 0;
  int64_t host_bytes = 0;

  TIGON_FIELDS(blocks, window, host_bytes)
};

// Each block's recompute level, and what else is done to save memory.
struct ActivationPlan {
  std::vector<Recompute> text;
  std::vector<Recompute> vision;
  bool offloads = false;      // What all the blocks save is offloaded to host memory.
  bool saves_states = false;  // the delta rule's convolution and states, or q and k after a QK-norm
  EarlyOffload early_offload;

  TIGON_FIELDS(text, vision, offloads, saves_states, early_offload)
};

// The bytes that the stack's mean block saves for its backward pass, and the FLOPs that it recomputes there.
int64_t saved_bytes(const StackShape& stack, int64_t element_bytes, Recompute level);
double recomputed_flops(const StackShape& stack, Recompute level);

// The bytes that `saves_states` adds to the mean block.
int64_t mixer_state_bytes(const StackShape& stack, int64_t element_bytes);

// The most memory that activations take at any moment of the forward and backward pass.
int64_t peak_bytes(const StepShape& step, const ActivationPlan& plan);

}  // namespace tigon
