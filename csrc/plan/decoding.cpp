#include "plan/decoding.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "plan/rules.h"

namespace tigon {
namespace {

// A prompt keeps its slot until its longest completion ends, so more prompts are held than would fill the
// rows.
constexpr int64_t kSlotsPerGroup = 3;
constexpr int64_t kRowStep = 8;  // Small changes in the free memory should not change a run's bits.
constexpr int64_t kTaps = 4;     // of the delta rule's convolution
constexpr int64_t kPatchesPerToken = 4;

constexpr double kBandwidthShare = 0.9;
constexpr double kLayerSeconds = 60e-6;     // for the small kernels, and the gaps between all
constexpr double kDispatchSeconds = 50e-6;  // An assumption, for a layer's two collectives.
constexpr double kPrefillShare = 0.7;

int64_t kv_bytes_per_token(const StepShape& model) {
  return (model.text.blocks - model.text.recurrent_blocks) * 2 * model.text.key_width * model.element_bytes;
}

int64_t state_bytes(const StepShape& model) {
  const StackShape& text = model.text;
  const int64_t channels = 2 * text.recurrent_key_width + text.recurrent_value_width;
  return text.recurrent_blocks *
         (4 * text.recurrent_value_width * text.recurrent_head_size + kTaps * channels * model.element_bytes);
}

// The most that a forward pass holds at once for each row, with a margin.
int64_t working_elements(const StackShape& stack, int64_t expert_ranks) {
  const int64_t mixer = 3 * (stack.query_width + 2 * stack.key_width) + 12 * stack.recurrent_value_width;
  const int64_t mlp = stack.top_k * (stack.width + 3 * stack.inner_width) * (expert_ranks > 1 ? 2 : 1);
  return 8 * stack.width + std::max(mixer, mlp);
}

// What a prefill of so many rows holds at once, if its experts all-gather their tokens.
int64_t gathering_elements(const StackShape& text, int64_t rows, int64_t ranks) {
  if (!gathers_tokens(ranks, ranks, text.top_k, true)) return 0;
  const int64_t gathered = rows * ranks;
  const int64_t slots = ceil_div(gathered, token_gather_chunks(rows, ranks, text.top_k)) * text.top_k;
  return (8 * rows + 2 * gathered) * text.width + slots * (text.width + text.inner_width);
}

DecodePlan with_rows(const StepShape& model, const DecodeRequest& request, int64_t rows) {
  const StackShape& text = model.text;
  const int64_t prompt_slots =
      std::min({request.prompts, rows, kSlotsPerGroup * ceil_div(rows, request.generations)});
  const int64_t cached =
      (prompt_slots == request.prompts ? request.prompt_tokens : prompt_slots * request.max_prompt_tokens) +
      rows * request.max_new_tokens;
  const int64_t text_elements = working_elements(text, request.expert_ranks);
  const int64_t prefilled =
      std::max(request.max_prompt_tokens, std::min(request.prefill_tokens, request.prompt_tokens));
  const int64_t vision_elements = kPatchesPerToken * (working_elements(model.vision, 1) + model.patch_width);
  const int64_t prefill = std::max(prefilled * std::max(text_elements, vision_elements),
                                   gathering_elements(text, prefilled, request.expert_ranks));
  // A decode step's tensors are held twice: from its first run, and in its CUDA graph.
  const int64_t step = 2 * rows * (model.vocabulary + request.expert_ranks * text_elements);
  const int64_t records =
      rows * request.max_new_tokens * (8 + (text.experts > 0 ? 2 * text.blocks * text.top_k : 0));
  return {rows, prompt_slots,
          cached * kv_bytes_per_token(model) + (rows + prompt_slots) * state_bytes(model) + records +
              (prefill + step) * model.element_bytes};
}

}  // namespace

DecodePlan size_decoding(const StepShape& model, const DecodeRequest& request, int64_t memory_budget) {
  const int64_t sequences = request.prompts * request.generations;
  for (int64_t rows = std::min(request.max_rows, sequences); rows > 1;
       rows = rows > kRowStep ? (rows - 1) / kRowStep * kRowStep : rows - 1) {
    if (const DecodePlan decoding = with_rows(model, request, rows); decoding.bytes <= memory_budget)
      return decoding;
  }
  return with_rows(model, request, 1);
}

double decoding_seconds(const Job& job, const RankParameters& parameters, const DecodeRequest& request,
                        const DecodePlan& decoding) {
  const StackShape& text = job.model.text;
  const double dense = parameters.text.dense + parameters.head.dense;
  const double chosen = text.experts > 0 ? static_cast<double>(text.top_k) / text.experts : 0;
  const double active = dense + chosen * parameters.text.experts;
  const auto step_seconds = [&](double rows) {
    const double read_share = 1 - std::pow(1 - chosen, rows * request.expert_ranks);
    const double length = static_cast<double>(request.prompt_tokens) / request.prompts / request.generations +
                          request.max_new_tokens / 2.0;
    const double bytes =
        (dense + read_share * parameters.text.experts / request.expert_ranks) * job.model.element_bytes +
        parameters.text.dense_dequantize_bytes + parameters.text.expert_dequantize_bytes +
        rows * (length * kv_bytes_per_token(job.model) + 3.0 * state_bytes(job.model));
    const double sent = 2.0 * rows * (request.expert_ranks - 1) * text.width * job.model.element_bytes;
    const double dispatch =
        request.expert_ranks > 1 ? kDispatchSeconds + sent / job.cluster.link_bandwidth : 0;
    return std::max(bytes / (kBandwidthShare * job.cluster.memory_bandwidth),
                    2 * rows * active / job.cluster.flops) +
           text.blocks * (kLayerSeconds + dispatch);
  };
  const int64_t sequences = request.prompts * request.generations;
  const int64_t batches = ceil_div(sequences, decoding.rows);
  const double prefill = 2 * request.prompt_tokens *
                         (active + kPatchesPerToken * parameters.tower.dense / 2) /
                         (kPrefillShare * job.cluster.flops);
  return prefill + batches * request.max_new_tokens * step_seconds(static_cast<double>(sequences) / batches);
}

}  // namespace tigon
