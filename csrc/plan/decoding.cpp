#include "plan/decoding.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"

namespace tigon {
namespace {

// A prompt keeps its place until its longest completion ends, so more are held than would fill the rows.
constexpr int64_t kPlacesForEachGroup = 3;
constexpr int64_t kRowStep = 8;  // Little changes in the free memory should not change a run's bits.
constexpr int64_t kTaps = 4;
constexpr int64_t kPatchesForEachToken = 4;

constexpr double kBandwidthShare = 0.9;
constexpr double kLayerSeconds = 60e-6;     // for the small kernels, and the gaps between all
constexpr double kExchangeSeconds = 50e-6;  // An assumption, for a layer's two collectives.
constexpr double kPrefillShare = 0.7;

int64_t token_bytes(const StepShape& model) {
  return (model.text.blocks - model.text.recurrent_blocks) * 2 * model.text.key_width * model.element_bytes;
}

int64_t state_bytes(const StepShape& model) {
  const StackShape& text = model.text;
  const int64_t channels = 2 * text.recurrent_key_width + text.recurrent_value_width;
  return text.recurrent_blocks *
         (4 * text.recurrent_value_width * text.recurrent_head_size + kTaps * channels * model.element_bytes);
}

// The most that a forward pass holds at once for each row, with some to spare.
int64_t working_elements(const StackShape& stack, int64_t expert_ranks) {
  const int64_t mixer = 3 * (stack.query_width + 2 * stack.key_width) + 12 * stack.recurrent_value_width;
  const int64_t mlp = stack.top_k * (stack.width + 3 * stack.inner_width) * (expert_ranks > 1 ? 2 : 1);
  return 8 * stack.width + std::max(mixer, mlp);
}

Decoding with_rows(const StepShape& model, const Demand& demand, int64_t rows) {
  const StackShape& text = model.text;
  const int64_t places =
      std::min({demand.prompts, rows, kPlacesForEachGroup * ceil_div(rows, demand.generations)});
  const int64_t cached = (places == demand.prompts ? demand.prompt_tokens : places * demand.longest_prompt) +
                         rows * demand.new_tokens;
  const int64_t text_elements = working_elements(text, demand.expert_ranks);
  const int64_t prefilled =
      std::max(demand.longest_prompt, std::min(demand.prefill_tokens, demand.prompt_tokens));
  const int64_t prefill =
      prefilled *
      std::max(text_elements, kPatchesForEachToken * (working_elements(model.vision, 1) + model.patch_width));
  // Once as it first runs, and once in its graph.
  const int64_t step = 2 * rows * (model.vocabulary + demand.expert_ranks * text_elements);
  const int64_t records =
      rows * demand.new_tokens * (8 + (text.experts > 0 ? 2 * text.blocks * text.top_k : 0));
  return {rows, places,
          cached * token_bytes(model) + (rows + places) * state_bytes(model) + records +
              (prefill + step) * model.element_bytes};
}

}  // namespace

Decoding size_decoding(const StepShape& model, const Demand& demand, int64_t room) {
  const int64_t sequences = demand.prompts * demand.generations;
  for (int64_t rows = std::min(demand.most_rows, sequences); rows > 1;
       rows = rows > kRowStep ? (rows - 1) / kRowStep * kRowStep : rows - 1) {
    if (const Decoding decoding = with_rows(model, demand, rows); decoding.bytes <= room) return decoding;
  }
  return with_rows(model, demand, 1);
}

double decoding_seconds(const Job& job, const Holdings& holdings, const Demand& demand,
                        const Decoding& decoding) {
  const StackShape& text = job.model.text;
  const double dense = holdings.text.dense + holdings.head.dense;
  const double chosen = text.experts > 0 ? static_cast<double>(text.top_k) / text.experts : 0;
  const double active = dense + chosen * holdings.text.banks;
  const auto wave = [&](double rows) {
    const double reached = 1 - std::pow(1 - chosen, rows * demand.expert_ranks);
    const double length = static_cast<double>(demand.prompt_tokens) / demand.prompts / demand.generations +
                          demand.new_tokens / 2.0;
    const double bytes =
        (dense + reached * holdings.text.banks / demand.expert_ranks) * job.model.element_bytes +
        holdings.text.dense_expanding_bytes + holdings.text.bank_expanding_bytes +
        rows * (length * token_bytes(job.model) + 3.0 * state_bytes(job.model));
    const double sent = 2.0 * rows * (demand.expert_ranks - 1) * text.width * job.model.element_bytes;
    const double exchange = demand.expert_ranks > 1 ? kExchangeSeconds + sent / job.cluster.link_rate : 0;
    return std::max(bytes / (kBandwidthShare * job.cluster.memory_rate),
                    2 * rows * active / job.cluster.flops) +
           text.blocks * (kLayerSeconds + exchange);
  };
  const int64_t sequences = demand.prompts * demand.generations;
  const int64_t waves = ceil_div(sequences, decoding.rows);
  const double prefill = 2 * demand.prompt_tokens *
                         (active + kPatchesForEachToken * holdings.tower.dense / 2) /
                         (kPrefillShare * job.cluster.flops);
  return prefill + waves * demand.new_tokens * wave(static_cast<double>(sequences) / waves);
}

}  // namespace tigon
