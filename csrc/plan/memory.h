// The device memory that a micro-batch needs beyond weights, gradients and optimizer state. It follows what
// the operators in csrc/ops keep and allocate.
#pragma once

#include <cstdint>
#include <vector>

#include "core/fields.h"

namespace tigon {

// What a block repeats in the backward pass. Norms and activations are repeated at every level.
enum class Recompute : int32_t {
  none,
  mlp,       // the first product of the MLP or the experts
  products,  // all but attention itself
  layer,
};
constexpr int kRecomputeLevels = 4;
constexpr Names<kRecomputeLevels> names_of(Recompute) { return {"none", "mlp", "products", "layer"}; }

// The text layers or the vision blocks, with a micro-batch's rows in them.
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
  int64_t attended_pairs = 0;  // of a query and a key
  int64_t guest_rows = 0;      // that come from other ranks to the experts here
  int64_t pooled_rows = 0;     // that a block's split projections take as input, all together
  bool gates_attention = false;
  int64_t shared_width = 0;  // of the shared expert's activation
  // Those that run the delta rule in place of attention. Every block is counted as the stack's mean one.
  int64_t recurrent_blocks = 0;
  int64_t recurrent_key_width = 0;
  int64_t recurrent_value_width = 0;
  int64_t recurrent_head_size = 0;  // of a key
  bool recurs_on_tensor_cores = false;
  bool is_fp8 = false;
  bool keeps_codes = false;  // of the projections' inputs, because their weights train in FP8

  static constexpr std::string_view kFieldNames =
      "blocks, width, query_width, key_width, heads, inner_width, is_gated, experts, top_k, gates_attention, "
      "shared_width, recurrent_blocks, recurrent_key_width, recurrent_value_width, recurrent_head_size, "
      "delta_on_tensor_cores, is_fp8, saves_fp8_inputs";
  auto fields() {
    return std::tie(blocks, width, query_width, key_width, heads, inner_width, is_gated, experts, top_k,
                    gates_attention, shared_width, recurrent_blocks, recurrent_key_width,
                    recurrent_value_width, recurrent_head_size, recurs_on_tensor_cores, is_fp8, keeps_codes);
  }
};

struct StepShape {
  StackShape text;
  StackShape vision;
  int64_t element_bytes = 2;
  int64_t vocabulary = 0;
  int64_t labelled = 0;
  int64_t logit_rows = 0;  // in one chunk of the loss
  bool head_trains = false;
  int64_t patch_width = 0;
  int64_t mergers = 0;
  bool is_tuned = false;  // whether Hopper's kernels run
  int64_t in_flight = 1;  // micro-batches whose forward pass is done and backward pass is not

  static constexpr std::string_view kFieldNames =
      "text, vision, element_bytes, vocabulary, head_trains, patch_width, mergers, hopper_kernels";
  auto fields() {
    return std::tie(text, vision, element_bytes, vocabulary, head_trains, patch_width, mergers, is_tuned);
  }
};

struct Saving {
  std::vector<Recompute> text;
  std::vector<Recompute> vision;
  bool offloads = false;      // What blocks keep waits in host memory.
  bool keeps_states = false;  // The delta rule repeats neither its convolution nor its states.

  TIGON_FIELDS(text, vision, offloads, keeps_states)
};

int64_t kept_bytes(const StackShape& stack, int64_t element_bytes, Recompute level);
double repeated_flops(const StackShape& stack, Recompute level);
int64_t delta_state_bytes(const StackShape& stack);  // what keeps_states adds to the mean block
int64_t peak_bytes(const StepShape& step, const Saving& saving);

}  // namespace tigon
