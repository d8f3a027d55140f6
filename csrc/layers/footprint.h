// The sizes from which each block declares its footprint: the memory that it saves and allocates. A footprint
// needs no tensor and no GPU, so the planner can ask for that of any model.
#pragma once

#include <cstdint>

#include "layers/spec.h"

namespace tigon {

constexpr int64_t kWordBytes = 4;  // of an fp32 value or an index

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
  int64_t repeated_rows = 0;    // the copies of shared prefixes, of which attention sees k and v
  int64_t attention_pairs = 0;  // of a query and a key
  int64_t received_rows = 0;    // the tokens that other ranks dispatch to the experts here
  int64_t gather_chunks = 0;    // the chunks in which the experts all-gather those, or 0 if they do not
  int64_t gathered_rows = 0;    // the inputs that a block's tensor-parallel projections all-gather
  bool is_split = false;        // Collectives lie between its blocks, so a layer runs in parts.
  bool gates_attention = false;
  bool has_qk_norm = false;
  bool mlp_trains = true;    // whether anything in the MLP or the MoE block does
  int64_t shared_width = 0;  // of the shared expert's activation
  int64_t lora_ranks = 0;    // summed over a block's projections that save their low-rank activations
  // Recurrent blocks run the delta rule in place of attention. Each block is counted as the stack's mean.
  int64_t recurrent_blocks = 0;
  int64_t recurrent_key_width = 0;
  int64_t recurrent_value_width = 0;
  int64_t recurrent_head_size = 0;  // of a key
  int64_t recurrent_heads = 0;      // of values
  bool delta_on_tensor_cores = false;
  bool mixer_in_fp8 = false;  // Its projections run in FP8. A shared expert is counted with them.
  bool mlp_in_fp8 = false;    // or the experts
  bool last_mlp_in_bf16 = false;
  bool saves_fp8_inputs = false;  // The projections save their inputs in FP8, for the wgrad GEMMs.
  bool is_mxfp8 = false;
  bool emulates_fp8 = false;

  TIGON_FIELDS(blocks, width, query_width, key_width, heads, inner_width, is_gated, experts, top_k,
               gates_attention, has_qk_norm, shared_width, lora_ranks, recurrent_blocks, recurrent_key_width,
               recurrent_value_width, recurrent_head_size, recurrent_heads, delta_on_tensor_cores,
               mixer_in_fp8, mlp_in_fp8, last_mlp_in_bf16, saves_fp8_inputs, is_mxfp8, emulates_fp8,
               mlp_trains)

  int64_t output_rows() const { return rows - unread_rows; }
  int64_t qkv_width() const { return query_width + 2 * key_width; }
  int64_t convolved_width() const { return 2 * recurrent_key_width + recurrent_value_width; }
  int64_t first_gemm_width() const { return inner_width * (is_gated ? 2 : 1); }
  bool is_fp8() const { return mixer_in_fp8 || mlp_in_fp8; }
  bool mixer_saves_fp8_inputs() const { return mixer_in_fp8 && saves_fp8_inputs; }
  // The bytes of a value in one FP8 layout. MXFP8 adds a scale for each 32.
  double fp8_value_bytes() const { return is_mxfp8 ? 33.0 / 32 : 1; }
};

// One layer of a stack.
struct LayerShape : StackShape {
  bool is_recurrent = false;
  int64_t element_bytes = 2;
  KernelPath kernel_path = KernelPath::portable;

  // The delta rule repeats only the last chunks of a prefix, so for it this is an upper bound.
  LayerShape with_repeated_rows() const {
    LayerShape whole = *this;
    whole.rows += repeated_rows;
    return whole;
  }
  int64_t bytes(int64_t elements) const { return elements * element_bytes; }
  int64_t fp8_bytes(int64_t values) const { return static_cast<int64_t>(values * fp8_value_bytes()); }
};

struct Footprint {
  int64_t saved = 0;
  int64_t working = 0;  // the most that the backward pass adds to that at once
};

}  // namespace tigon
