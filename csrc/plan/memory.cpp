#include "plan/memory.h"

#include <algorithm>
#include <array>

#include "layers/layer_footprint.h"

namespace tigon {
namespace {

// Averages an amount over the stack, given that of an attention block and that of a delta rule block.
int64_t mean_block(const StackShape& stack, int64_t attending, int64_t recurrent) {
  if (stack.recurrent_blocks == 0) return attending;
  return attending + (recurrent - attending) * stack.recurrent_blocks / stack.blocks;
}

// What the stack's mean block saves, and the backward peak of the kind of block that needs most.
LayerFootprint mean_footprint(const StackShape& stack, int64_t element_bytes, KernelPath path,
                              Recompute level) {
  const LayerFootprint attending = layer_footprint({stack, false, element_bytes, path}, level);
  if (stack.recurrent_blocks == 0) return attending;
  const LayerFootprint recurrent = layer_footprint({stack, true, element_bytes, path}, level);
  return {
      mean_block(stack, attending.saved, recurrent.saved),
      mean_block(stack, attending.resident, recurrent.resident),
      std::max(recurrent.backward_peak, stack.recurrent_blocks < stack.blocks ? attending.backward_peak : 0)};
}

// The outputs of the projections before the mixer, and the input of the one after it.
int64_t around_mixer_width(const StackShape& stack) {
  return mean_block(stack, stack.qkv_width() + (stack.gates_attention ? 2 : 1) * stack.query_width,
                    stack.convolved_width() + 2 * stack.recurrent_value_width);
}

// What the loss allocates: a chunk of logits, the hidden states' gradients, and a sum over chunks.
int64_t head_bytes(const StepShape& step) {
  const StackShape& text = step.text;
  const int64_t logits = std::min(step.logit_rows, step.labelled) * step.vocabulary * step.element_bytes;
  const bool sums_chunks = step.head_trains && step.labelled > step.logit_rows;
  const int64_t rows = 2 * text.rows + 2 * step.labelled;
  return logits + rows * text.width * step.element_bytes +
         (sums_chunks ? step.vocabulary * text.width * kWordBytes : 0);
}

// What lives through the whole pass: the pixels, the rotary tables, and the mergers' tensors.
int64_t lasting_bytes(const StepShape& step) {
  const StackShape& vision = step.vision;
  const auto table = [](const StackShape& stack) {
    return stack.heads > 0 ? stack.rows * stack.query_width / stack.heads * kWordBytes : 0;
  };
  // Four patches make a token. Without a backward pass, only the mergers' and the tower's outputs stay.
  const int64_t merged = step.mergers_have_backward ? step.mergers * (3 * vision.width + step.text.width / 2)
                                                    : step.mergers * step.text.width / 4 + vision.width;
  const int64_t cast_pixels = vision.blocks > 0 ? step.patch_width : 0;
  return vision.rows * (step.patch_width * kWordBytes + (merged + cast_pixels) * step.element_bytes) +
         table(vision) + table(step.text);
}

struct StackBytes {
  int64_t held = 0;  // once its forward pass is over
  int64_t peak = 0;

  void add(int64_t bytes) {
    held += bytes;
    peak += bytes;
  }
};

StackBytes stack_bytes(const StepShape& step, const StackShape& stack, const std::vector<Recompute>& levels,
                       bool offloads, int64_t unread_rows = 0, const EarlyOffload& early = {}) {
  StackShape last = stack;
  last.unread_rows = unread_rows;
  last.mlp_in_fp8 = stack.mlp_in_fp8 && !stack.last_mlp_in_bf16;
  const auto footprint = [&](const StackShape& shape, Recompute level) {
    return mean_footprint(shape, step.element_bytes, step.kernel_path, level);
  };
  std::array<LayerFootprint, kRecomputeLevels> footprints{};
  for (int level = 0; level < kRecomputeLevels; ++level)
    footprints[level] = footprint(stack, static_cast<Recompute>(level));
  const auto at = [&](Recompute level) { return footprints[static_cast<int>(level)]; };
  StackBytes total{.peak = at(Recompute::layer).backward_peak};
  int64_t resident = 0;
  for (int64_t block = 0; block < std::ssize(levels); ++block) {
    const LayerFootprint own =
        block + 1 == std::ssize(levels) ? footprint(last, levels[block]) : at(levels[block]);
    if (const int64_t gone = block - early.window - 1; gone >= 0 && gone < early.blocks)
      total.held -= at(levels[gone]).saved - at(levels[gone]).resident;
    total.peak = std::max(total.peak, total.held + own.backward_peak);
    // Under offloading, one block's tensors are always being copied, out or back.
    total.held = (offloads ? resident : total.held) + own.saved;
    resident += own.resident;
  }
  return total;
}

}  // namespace

int64_t saved_bytes(const StackShape& stack, int64_t element_bytes, Recompute level) {
  return mean_footprint(stack, element_bytes, KernelPath::portable, level).saved;
}

double recomputed_flops(const StackShape& stack, Recompute level) {
  int64_t columns = 0;
  if (level >= Recompute::mlp) columns += stack.top_k * stack.first_gemm_width();
  if (level >= Recompute::products)
    columns += around_mixer_width(stack) + stack.experts + 3 * stack.shared_width;
  const int64_t pairs = level == Recompute::layer ? mean_block(stack, stack.attention_pairs, 0) : 0;
  return 2.0 * static_cast<double>(stack.rows * stack.width) * static_cast<double>(columns) +
         4.0 * static_cast<double>(pairs) * static_cast<double>(stack.query_width);
}

int64_t mixer_state_bytes(const StackShape& stack, int64_t element_bytes) {
  const LayerShape layer{stack, false, element_bytes};
  return mean_block(stack, attention_state_bytes(layer), recurrent_state_bytes(layer.with_repeated_rows()));
}

int64_t peak_bytes(const StepShape& step, const ActivationPlan& plan) {
  StackBytes vision = stack_bytes(step, step.vision, plan.vision, plan.offloads);
  StackBytes text =
      stack_bytes(step, step.text, plan.text, plan.offloads, step.unread_rows, plan.early_offload);
  if (plan.saves_states) {
    text.held += step.text.blocks * mixer_state_bytes(step.text, step.element_bytes);
    text.peak += (step.text.blocks - 1) * mixer_state_bytes(step.text, step.element_bytes);
  }
  if (plan.saves_inputs) {
    vision.add(step.vision.blocks * projection_input_bytes({step.vision, false, step.element_bytes}));
    text.add(step.text.blocks * projection_input_bytes({step.text, false, step.element_bytes}));
  }
  const int64_t after_vision = std::max(text.peak, text.held + head_bytes(step));
  const int64_t earlier = (step.in_flight - 1) * (lasting_bytes(step) + vision.held + text.held);
  return earlier + lasting_bytes(step) + std::max(vision.peak, vision.held + after_vision);
}

}  // namespace tigon
