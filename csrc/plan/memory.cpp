#include "plan/memory.h"

#include <algorithm>
#include <array>

#include "kernels/attention/cudnn/attention.h"
#include "kernels/delta/chunked.h"
#include "kernels/expert_sort/expert_sort.h"
#include "kernels/mxfp8/mxfp8.h"

namespace tigon {
namespace {

constexpr int64_t kWord = 4;  // an fp32 value or an index

// The rows of the MLP's GEMMs. For experts, each token takes `top_k` rows, and each expert's rows are padded.
int64_t inner_rows(const StackShape& stack) {
  const int64_t rows = stack.output_rows();
  return stack.experts > 0 ? slots_for(rows * stack.top_k, stack.experts) : rows;
}
int64_t first_gemm_width(const StackShape& stack) { return stack.inner_width * (stack.is_gated ? 2 : 1); }
int64_t qkv_width(const StackShape& stack) { return stack.query_width + 2 * stack.key_width; }
int64_t gate_width(const StackShape& stack) { return stack.gates_attention ? stack.query_width : 0; }
int64_t convolved_width(const StackShape& stack) {
  return 2 * stack.recurrent_key_width + stack.recurrent_value_width;
}

// Averages an amount over the stack, given that of an attention block and that of a delta rule block.
int64_t mean_block(const StackShape& stack, int64_t attending, int64_t recurrent) {
  if (stack.recurrent_blocks == 0) return attending;
  return attending + (recurrent - attending) * stack.recurrent_blocks / stack.blocks;
}

// The outputs of the projections before the mixer, and the input of the one after it.
int64_t around_mixer_width(const StackShape& stack) {
  return mean_block(stack, qkv_width(stack) + gate_width(stack) + stack.query_width,
                    convolved_width(stack) + 2 * stack.recurrent_value_width);
}

// The experts' routing, which is neither recomputed nor offloaded.
int64_t routing_bytes(const StackShape& stack) {
  if (stack.experts == 0) return 0;
  return 2 * ((stack.rows + stack.received_rows) * stack.top_k + inner_rows(stack)) * kWord;
}

// What a gated block saves after its mixer. It is already freed when the mixer's backward pass runs.
int64_t after_mixer_width(const StackShape& stack) {
  return mean_block(stack, stack.query_width, stack.recurrent_value_width) +
         (stack.experts > 0 ? 2 : 1) * stack.width + 3 * stack.shared_width;
}

// What the delta rule's backward pass allocates. Off tensor cores, its intermediate tensors are in fp32.
int64_t recurrence_bytes(const StackShape& stack, int64_t element_bytes) {
  const int64_t values = stack.recurrent_value_width;
  const int64_t chunk_states = values * stack.recurrent_head_size / kChunkRows;
  const int64_t inner = 2 * (convolved_width(stack) + values + chunk_states);
  // Each chunk's triangular systems are about as large as its values.
  const int64_t working = stack.delta_on_tensor_cores ? (inner + values) * element_bytes
                                                      : (inner + stack.recurrent_key_width) * kWord;
  return stack.rows *
         (working + (convolved_width(stack) + 2 * values - after_mixer_width(stack)) * element_bytes);
}

// The buffers in which attention's backward pass accumulates its gradients.
int64_t attention_accumulator_bytes(const StepShape& step, const StackShape& stack) {
  const int64_t queries = stack.query_width;
  if (step.kernel_path == KernelPath::library) {
    // cuDNN has one for q, with its stride, and one each for k and v with a copy for every query head.
    const int64_t query_stride = stack.gates_attention ? queries : qkv_width(stack);
    return cudnn_token_bucket(stack.rows) * (query_stride + 2 * queries) * kWord;
  }
  if (!stack.gates_attention) return stack.rows * qkv_width(stack) * kWord;
  if (step.on_hopper()) return stack.rows * 2 * stack.key_width * kWord;
  // torch's kernel returns gradients of its own, with those of k and v first for every query head.
  return stack.rows * ((qkv_width(stack) + 2 * queries) * step.element_bytes + queries * kWord);
}

// What attention's backward pass allocates. It rotates q and k again.
int64_t attention_bytes(const StepShape& step, const StackShape& stack) {
  const int64_t queries = stack.query_width;
  const int64_t elements =
      stack.gates_attention ? qkv_width(stack) + 5 * queries + 2 * stack.key_width - after_mixer_width(stack)
                            : 2 * qkv_width(stack) + queries;
  return stack.rows * elements * step.element_bytes + attention_accumulator_bytes(step, stack);
}

// The rows of the MLP's columnwise operands. MXFP8 leaves each expert room to fill its last tile.
int64_t columnwise_rows(const StackShape& stack) {
  return inner_rows(stack) + (stack.is_mxfp8 ? stack.experts * kMxTile : 0);
}

// What saving the projections' inputs in FP8 adds.
int64_t fp8_input_bytes(const StackShape& stack, int64_t element_bytes, Recompute level) {
  if (!stack.saves_fp8_inputs || level > Recompute::mlp) return 0;
  const int64_t shared = stack.shared_width > 0 ? stack.width + stack.shared_width : 0;
  const int64_t mixed = mean_block(stack, stack.query_width, stack.recurrent_value_width);
  // Some inputs are then saved in no other form.
  const int64_t replaced = mean_block(stack, gate_width(stack), stack.recurrent_value_width);
  int64_t values = stack.rows * (stack.width + mixed + shared);
  if (level < Recompute::mlp && stack.mlp_in_fp8())
    values += columnwise_rows(stack) * (stack.inner_width + (stack.experts > 0 ? 0 : stack.width));
  return static_cast<int64_t>(values * stack.fp8_value_bytes()) - stack.rows * replaced * element_bytes;
}

// What FP8 adds to the backward pass of the MLP or the experts, with weights that it quantises for that pass.
int64_t fp8_working_bytes(const StepShape& step, const StackShape& stack) {
  if (!stack.mlp_in_fp8()) return 0;
  const int64_t wide = first_gemm_width(stack);
  const int64_t weights = std::max<int64_t>(1, stack.experts) * stack.width * (wide + stack.inner_width);
  const int64_t transposed = stack.saves_fp8_inputs ? wide + (stack.experts > 0 ? 2 * stack.width : 0) : 0;
  const int64_t values = weights + inner_rows(stack) * wide + columnwise_rows(stack) * transposed;
  const auto fp8_data = static_cast<int64_t>(values * stack.fp8_value_bytes());
  // Emulated FP8 GEMMs dequantise their operands again.
  if (stack.emulates_fp8) return fp8_data + 2 * (weights + inner_rows(stack) * (wide + stack.width));
  // torch's scaled GEMMs write a wgrad to a buffer, from which it is added to the gradient.
  return fp8_data + (step.on_hopper() || !stack.saves_fp8_inputs ? 0 : 2 * weights);
}

// What a block's backward pass allocates on top of all that it would save with no recomputation.
int64_t working_bytes(const StepShape& step, const StackShape& stack) {
  const int64_t bytes = step.element_bytes;
  const int64_t residual = stack.rows * stack.width * bytes;
  const int64_t pre_activation = inner_rows(stack) * first_gemm_width(stack) * bytes;
  const int64_t activated = inner_rows(stack) * stack.inner_width * bytes;
  int64_t mlp = pre_activation + std::max(activated, 2 * residual);
  if (stack.experts > 0) {
    const int64_t routed = inner_rows(stack) * stack.width * bytes;
    const bool gathers = stack.mlp_in_fp8() ? !stack.emulates_fp8 && !stack.is_mxfp8 : bytes == 2;
    const bool reads_tokens_in_place = gathers && stack.inner_width % 64 == 0;
    mlp = pre_activation + routed + (reads_tokens_in_place ? residual : activated);
    // torch's grouped GEMM needs the tokens copied into expert order, and writes a wgrad to a buffer.
    if (step.kernel_path == KernelPath::library && !stack.mlp_in_fp8())
      mlp += routed + stack.experts * stack.width * first_gemm_width(stack) * bytes;
  }
  // By then the pre-activation is gone.
  const int64_t mixer =
      (stack.recurrent_blocks > 0 ? recurrence_bytes(stack, bytes) : attention_bytes(step, stack)) -
      pre_activation;
  // Dispatched tokens and their gradients each have a send and a receive buffer. saved_bytes counts one.
  mlp += 3 * stack.received_rows * stack.width * bytes + fp8_working_bytes(step, stack);
  return residual + std::max(mlp, mixer);
}

// The peak of one block's backward pass, for the kind of block that needs most.
int64_t running_bytes(const StepShape& step, const StackShape& stack) {
  const auto of_kind = [&](int64_t recurrent_blocks) {
    StackShape kind = stack;
    kind.recurrent_blocks = recurrent_blocks;
    return saved_bytes(kind, step.element_bytes, Recompute::none) + working_bytes(step, kind);
  };
  if (stack.recurrent_blocks == 0) return of_kind(0);
  return std::max(of_kind(stack.blocks), stack.recurrent_blocks < stack.blocks ? of_kind(0) : 0);
}

// What the loss allocates: a chunk of logits, the hidden states' gradients, and a sum over chunks.
int64_t head_bytes(const StepShape& step) {
  const StackShape& text = step.text;
  const int64_t logits = std::min(step.logit_rows, step.labelled) * step.vocabulary * step.element_bytes;
  const bool sums_chunks = step.head_trains && step.labelled > step.logit_rows;
  const int64_t rows = 2 * text.rows + 2 * step.labelled;
  return logits + rows * text.width * step.element_bytes +
         (sums_chunks ? step.vocabulary * text.width * kWord : 0);
}

// What lives through the whole pass: the pixels, the rotary tables, and the mergers' tensors.
int64_t lasting_bytes(const StepShape& step) {
  const StackShape& vision = step.vision;
  const auto table = [](const StackShape& stack) {
    return stack.heads > 0 ? stack.rows * stack.query_width / stack.heads * kWord : 0;
  };
  // Four patches make a token. Without a backward pass, only the mergers' and the tower's outputs stay.
  const int64_t merged = step.mergers_have_backward ? step.mergers * (3 * vision.width + step.text.width / 2)
                                                    : step.mergers * step.text.width / 4 + vision.width;
  const int64_t cast_pixels = vision.blocks > 0 ? step.patch_width : 0;
  return vision.rows * (step.patch_width * kWord + (merged + cast_pixels) * step.element_bytes) +
         table(vision) + table(step.text);
}

struct StackBytes {
  int64_t held = 0;  // once its forward pass is over
  int64_t peak = 0;
};

StackBytes stack_bytes(const StepShape& step, const StackShape& stack, const std::vector<Recompute>& levels,
                       bool offloads, int64_t unread_rows = 0, const EarlyOffload& early = {}) {
  StackShape last = stack;
  last.unread_rows = unread_rows;
  const int64_t running = running_bytes(step, stack);
  StackBytes total{.peak = running};
  std::array<int64_t, kRecomputeLevels> saved{};
  for (int level = 0; level < kRecomputeLevels; ++level)
    saved[level] = saved_bytes(stack, step.element_bytes, static_cast<Recompute>(level));
  const auto saved_at = [&](Recompute level) { return saved[static_cast<int>(level)]; };
  const int64_t routing = routing_bytes(stack);
  int64_t resident = 0;
  for (int64_t block = 0; block < std::ssize(levels); ++block) {
    const Recompute level = levels[block];
    const bool is_last = block + 1 == std::ssize(levels);
    if (const int64_t gone = block - early.window - 1; gone >= 0 && gone < early.blocks)
      total.held -= saved_at(levels[gone]) - routing;
    total.peak = std::max(total.peak, total.held + (is_last ? running_bytes(step, last) : running));
    // Under offloading, one block's tensors are always being copied, out or back.
    total.held = (offloads ? resident : total.held) +
                 (is_last ? saved_bytes(last, step.element_bytes, level) : saved_at(level));
    resident += routing;
    // Attention's results are held outside autograd at this level, and so are never offloaded.
    if (level == Recompute::products) resident += saved_at(level) - saved_at(Recompute::layer);
  }
  return total;
}

}  // namespace

int64_t saved_bytes(const StackShape& stack, int64_t element_bytes, Recompute level) {
  int64_t elements = stack.rows * stack.width;
  int64_t words = 0;
  if (level <= Recompute::products) {
    elements += stack.rows * mean_block(stack, stack.query_width, 0);
    words += stack.rows * mean_block(stack, stack.heads, 0);
  }
  if (level <= Recompute::mlp) {
    // Without a gate, the output projection's input is attention's result, which is counted above.
    const int64_t counted = mean_block(stack, stack.query_width - gate_width(stack), 0);
    elements += stack.rows * mean_block(stack, 0, stack.recurrent_value_width);  // before its norm
    elements += stack.rows * (around_mixer_width(stack) - counted) + stack.gathered_rows * stack.width;
    // The output projection saves the rows that are read as a copy of their own.
    const int64_t copied = stack.unread_rows > 0 ? counted : 0;
    elements += stack.output_rows() * (copied + stack.width + 2 * stack.shared_width);
    elements += stack.rows * stack.lora_ranks;
    words += stack.rows * 4;  // two norms' moments
  }
  if (level <= Recompute::mlp && stack.experts > 0) {
    elements += stack.output_rows() *
                ((stack.saves_moe_input || stack.received_rows > 0 ? stack.width : 0) + stack.experts);
    words += stack.output_rows() * stack.top_k;
  }
  if (level == Recompute::none)
    elements += inner_rows(stack) * first_gemm_width(stack) + stack.received_rows * stack.width;
  return elements * element_bytes + words * kWord + routing_bytes(stack) +
         fp8_input_bytes(stack, element_bytes, level);
}

double recomputed_flops(const StackShape& stack, Recompute level) {
  int64_t columns = 0;
  if (level >= Recompute::mlp) columns += stack.top_k * first_gemm_width(stack);
  if (level >= Recompute::products)
    columns += around_mixer_width(stack) + stack.experts + 3 * stack.shared_width;
  const int64_t pairs = level == Recompute::layer ? mean_block(stack, stack.attention_pairs, 0) : 0;
  return 2.0 * static_cast<double>(stack.rows * stack.width) * static_cast<double>(columns) +
         4.0 * static_cast<double>(pairs) * static_cast<double>(stack.query_width);
}

int64_t mixer_state_bytes(const StackShape& stack, int64_t element_bytes) {
  // Under FP8, spare memory gains more as copies of the weights.
  if (stack.has_qk_norm && !stack.gates_attention && !stack.is_fp8)
    return stack.rows * (stack.query_width + stack.key_width) * element_bytes;
  if (!stack.delta_on_tensor_cores) return 0;
  const int64_t values = stack.recurrent_value_width;
  const int64_t elements = convolved_width(stack) + values + values * stack.recurrent_head_size / kChunkRows;
  const int64_t per_head = kDeltaFactorsBytes / kChunkRows + 2 * kWord;
  return stack.rows * mean_block(stack, 0, 2 * elements + values / kChunkedDeltaHeadDim * per_head);
}

int64_t peak_bytes(const StepShape& step, const ActivationPlan& plan) {
  const StackBytes vision = stack_bytes(step, step.vision, plan.vision, plan.offloads);
  StackBytes text =
      stack_bytes(step, step.text, plan.text, plan.offloads, step.unread_rows, plan.early_offload);
  if (plan.saves_states) {
    text.held += step.text.blocks * mixer_state_bytes(step.text, step.element_bytes);
    text.peak += (step.text.blocks - 1) * mixer_state_bytes(step.text, step.element_bytes);
  }
  const int64_t after_vision = std::max(text.peak, text.held + head_bytes(step));
  const int64_t earlier = (step.in_flight - 1) * (lasting_bytes(step) + vision.held + text.held);
  return earlier + lasting_bytes(step) + std::max(vision.peak, vision.held + after_vision);
}

}  // namespace tigon
