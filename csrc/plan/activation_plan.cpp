#include "plan/activation_plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

namespace tigon {
namespace {

// Gathering the blocks once a step is worth raising the recompute level of this share of them by one.
constexpr double kRecomputeShareForGathering = 1.0 / 3;
// What a GPU computes in the time that it takes to move a bf16 value to or from its memory.
constexpr double kFlopsPerMovedElement = 470;
// Offloading early only gains speed. So it takes at most this share of the host memory that may be pinned,
// and only to save this share of the text layers' time.
constexpr double kEarlyOffloadHostShare = 0.5;
constexpr double kEarlyOffloadGain = 0.01;

ActivationPlan uniform(const StepShape& step, Recompute level, bool offloads) {
  return {std::vector(step.text.blocks, level), std::vector(step.vision.blocks, level), offloads};
}

// FP8 saves its inputs already, and LoRA's gradients need no norm's output.
bool gains_from_saved_inputs(const StepShape& step) {
  return step.text.mlp_trains && !step.text.is_fp8() && step.text.lora_ranks + step.vision.lora_ranks == 0;
}

struct Stack {
  const StackShape& shape;
  std::span<Recompute> levels;
};

// A move of blocks from one recompute level to a higher one.
struct Raise {
  std::span<Recompute> blocks;
  Recompute from{};
  Recompute to{};

  // The earliest blocks are raised first, since their activations are held longest.
  void apply_to(size_t count) const {
    std::ranges::fill(blocks.first(count), to);
    std::ranges::fill(blocks.subspan(count), from);
  }
};

// The time that a block spends recomputing, in FLOPs. From `products` on, its two norms and its rotation of q
// and k run again too, and each reads and writes its rows once.
double recompute_cost(const StackShape& stack, Recompute level) {
  const int64_t moved =
      level >= Recompute::products ? 4 * stack.width + 2 * (stack.query_width + stack.key_width) : 0;
  return recomputed_flops(stack, level) + kFlopsPerMovedElement * static_cast<double>(stack.rows * moved);
}

// The raise that frees memory in the least time. Each stack must be at a single level.
Raise cheapest_raise(const std::array<Stack, 2>& stacks, int64_t element_bytes) {
  double lowest = INFINITY;
  Raise cheapest;
  for (const auto& [shape, levels] : stacks) {
    const Recompute level = levels.empty() ? Recompute::layer : levels[0];
    for (int higher = static_cast<int>(level) + 1; higher < kRecomputeLevels; ++higher) {
      const auto next = static_cast<Recompute>(higher);
      const int64_t freed =
          saved_bytes(shape, element_bytes, level) - saved_bytes(shape, element_bytes, next);
      const double added = recompute_cost(shape, next) - recompute_cost(shape, level);
      if (const double price = added / static_cast<double>(freed); freed > 0 && price < lowest) {
        lowest = price;
        cheapest = {levels, level, next};
      }
    }
  }
  return cheapest;
}

// Raises the levels of the blocks that do not offload until the plan fits, or until none can rise.
ActivationPlan least_recomputation(const StepShape& step, int64_t memory_budget,
                                   const EarlyOffload& early_offload) {
  const auto fits = [&](const ActivationPlan& plan) { return peak_bytes(step, plan) <= memory_budget; };
  ActivationPlan plan = uniform(step, Recompute::none, false);
  plan.early_offload = early_offload;
  const std::array stacks{Stack{step.text, std::span(plan.text).subspan(early_offload.blocks)},
                          Stack{step.vision, plan.vision}};
  while (!fits(plan)) {
    const Raise raise = cheapest_raise(stacks, step.element_bytes);
    if (raise.blocks.empty()) break;
    size_t enough = raise.blocks.size();
    for (size_t too_few = 0; too_few + 1 < enough;) {
      const size_t middle = (too_few + enough) / 2;
      raise.apply_to(middle);
      (fits(plan) ? enough : too_few) = middle;
    }
    raise.apply_to(enough);
  }
  // The last raise may have freed more than was needed, so levels are lowered again where they can be.
  for (const Stack& stack : stacks) {
    // A level that a later block needs is also needed by the earlier blocks that have it.
    Recompute needed = Recompute::none;
    for (auto level = stack.levels.rbegin(); level != stack.levels.rend(); ++level) {
      const Recompute enough = *level;
      if (enough == needed) continue;
      for (*level = Recompute::none; *level < enough && !fits(plan);)
        *level = static_cast<Recompute>(static_cast<int>(*level) + 1);
      if (*level == enough) needed = enough;
    }
  }
  return plan;
}

double recompute_cost(const StepShape& step, const ActivationPlan& plan) {
  double cost = 0;
  for (const Recompute level : plan.text) cost += recompute_cost(step.text, level);
  for (const Recompute level : plan.vision) cost += recompute_cost(step.vision, level);
  return cost;
}

// The FLOPs of a text layer's forward pass. Its last GEMM is half the size of its MLP's first.
double forward_flops(const StackShape& text) {
  return recomputed_flops(text, Recompute::layer) + recomputed_flops(text, Recompute::mlp) / 2;
}

// Returns the ways to offload early that never make the GPU wait, in order of their number of blocks.
std::vector<EarlyOffload> hidden_offloads(const StepShape& step, const HostLink& link) {
  const int64_t block_bytes = saved_bytes(step.text, step.element_bytes, Recompute::none);
  const double blocks_per_copy = link.flops_per_byte * static_cast<double>(block_bytes) *
                                 (step.text.is_fp8() ? 2 : 1) / forward_flops(step.text);
  std::vector<EarlyOffload> offloads;
  for (int64_t blocks = 1;
       static_cast<double>(blocks * block_bytes) <= kEarlyOffloadHostShare * link.pinnable_bytes; ++blocks) {
    // The copies begin after the first block, and the last of them has waited for all the others.
    const auto window = static_cast<int64_t>(
        std::ceil(std::max(blocks_per_copy, 1 + static_cast<double>(blocks) * (blocks_per_copy - 1))));
    if (blocks + window >= step.text.blocks) break;
    offloads.push_back({blocks, window, blocks * block_bytes});
  }
  return offloads;
}

// Returns the plan that offloads early and recomputes least, if that gains enough over `recomputing`.
ActivationPlan with_early_offload(const StepShape& step, const ActivationRequest& request,
                                  const ActivationPlan& recomputing) {
  ActivationPlan best = recomputing;
  double lowest = recompute_cost(step, best);
  const double worthwhile =
      lowest - kEarlyOffloadGain * 3 * forward_flops(step.text) * static_cast<double>(step.text.blocks);
  for (const EarlyOffload& offload : hidden_offloads(step, request.host_link)) {
    if (worthwhile < 0 || lowest == 0) break;
    ActivationPlan plan = least_recomputation(step, request.memory_budget, offload);
    if (const double cost = recompute_cost(step, plan);
        cost < lowest && peak_bytes(step, plan) <= request.memory_budget) {
      lowest = cost;
      best = std::move(plan);
    }
  }
  return lowest <= worthwhile ? best : recomputing;
}

}  // namespace

int64_t sum_of_levels(const ActivationPlan& plan) {
  int64_t sum = 0;
  for (const auto* stack : {&plan.text, &plan.vision}) {
    for (const Recompute level : *stack) sum += static_cast<int64_t>(level);
  }
  return sum;
}

ActivationPlan choose_activation_plan(const StepShape& step, const ActivationRequest& request) {
  const auto fits = [&](const ActivationPlan& plan) {
    return peak_bytes(step, plan) <= request.memory_budget;
  };
  if (request.level.value_or(Recompute::none) == Recompute::none && !request.offloads.value_or(false)) {
    ActivationPlan fullest = uniform(step, Recompute::none, false);
    fullest.saves_states = mixer_state_bytes(step.text, step.element_bytes) > 0;
    fullest.saves_inputs = gains_from_saved_inputs(step);
    if (fits(fullest)) return fullest;
    fullest.saves_inputs = false;
    if (fits(fullest)) return fullest;
  }
  ActivationPlan leanest = uniform(step, request.level.value_or(Recompute::layer), false);
  leanest.offloads = request.offloads.value_or(!fits(leanest));
  if (request.level || leanest.offloads || !fits(leanest)) return leanest;

  const ActivationPlan recomputing = least_recomputation(step, request.memory_budget, {});
  const bool may_offload = request.offloads.value_or(true) && sum_of_levels(recomputing) > 0;
  return may_offload ? with_early_offload(step, request, recomputing) : recomputing;
}

GatherPolicy choose_gather_policy(const StepShape& step, const ActivationRequest& request,
                                  const GatheredBytes& gathered) {
  if (gathered.model_bytes == 0 && gathered.block_bytes == 0) return GatherPolicy::each_pass;
  const ActivationPlan ungathered = choose_activation_plan(step, request);
  const auto costs_at_most = [&](int64_t bytes, double levels) {
    if (bytes == 0) return false;
    const ActivationRequest tighter{request.memory_budget - bytes, request.level, request.offloads};
    const ActivationPlan tight = choose_activation_plan(step, tighter);
    return peak_bytes(step, tight) <= tighter.memory_budget && tight.offloads == ungathered.offloads &&
           sum_of_levels(tight) - sum_of_levels(ungathered) <= levels;
  };
  if (costs_at_most(gathered.model_bytes, 0)) return GatherPolicy::once;
  const double worth = kRecomputeShareForGathering * (step.text.blocks + step.vision.blocks);
  return costs_at_most(gathered.block_bytes, worth) ? GatherPolicy::blocks_once : GatherPolicy::each_pass;
}

}  // namespace tigon
