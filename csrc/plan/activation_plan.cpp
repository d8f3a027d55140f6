#include "plan/activation_plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

namespace tigon {
namespace {

// Gathering the blocks once a step is worth raising the recompute level of this share of them by one.
constexpr double kRecomputeShareForGathering = 1.0 / 3;

ActivationPlan uniform(const StepShape& step, Recompute level, bool offloads) {
  return {std::vector(step.text.blocks, level), std::vector(step.vision.blocks, level), offloads};
}

struct Stack {
  const StackShape& shape;
  std::vector<Recompute>& levels;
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

// The raise that frees memory for the fewest FLOPs. Each stack must be at a single level.
Raise cheapest_raise(const std::array<Stack, 2>& stacks, int64_t element_bytes) {
  double lowest = INFINITY;
  Raise cheapest;
  for (const auto& [shape, levels] : stacks) {
    const Recompute level = levels.empty() ? Recompute::layer : levels[0];
    for (int higher = static_cast<int>(level) + 1; higher < kRecomputeLevels; ++higher) {
      const auto next = static_cast<Recompute>(higher);
      const int64_t freed =
          saved_bytes(shape, element_bytes, level) - saved_bytes(shape, element_bytes, next);
      const double added = recomputed_flops(shape, next) - recomputed_flops(shape, level);
      if (const double price = added / static_cast<double>(freed); freed > 0 && price < lowest) {
        lowest = price;
        cheapest = {levels, level, next};
      }
    }
  }
  return cheapest;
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
  if (delta_state_bytes(step.text) > 0 && request.level.value_or(Recompute::none) == Recompute::none &&
      !request.offloads.value_or(false)) {
    ActivationPlan fullest = uniform(step, Recompute::none, false);
    fullest.saves_states = true;
    if (fits(fullest)) return fullest;
  }
  ActivationPlan leanest = uniform(step, request.level.value_or(Recompute::layer), false);
  leanest.offloads = request.offloads.value_or(!fits(leanest));
  if (request.level || leanest.offloads || !fits(leanest)) return leanest;

  ActivationPlan plan = uniform(step, Recompute::none, false);
  const std::array stacks{Stack{step.text, plan.text}, Stack{step.vision, plan.vision}};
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
