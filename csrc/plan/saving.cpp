#include "plan/saving.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

namespace tigon {
namespace {

constexpr double kWorthRepeating = 1.0 / 3;  // of the blocks, one level more, to gather them once a step

Saving uniform(const StepShape& step, Recompute level, bool offloads) {
  return {std::vector(step.text.blocks, level), std::vector(step.vision.blocks, level), offloads};
}

struct Stack {
  const StackShape& shape;
  std::vector<Recompute>& levels;
};

// Blocks of one level, and the next level for them.
struct Raise {
  std::span<Recompute> blocks;
  Recompute from{};
  Recompute to{};

  // The earliest go first, since their tensors are held longest.
  void apply_to(size_t count) const {
    std::ranges::fill(blocks.first(count), to);
    std::ranges::fill(blocks.subspan(count), from);
  }
};

// The one that frees memory at the lowest price, if each stack is at one level.
Raise cheapest_raise(const std::array<Stack, 2>& stacks, int64_t element_bytes) {
  double lowest = INFINITY;
  Raise cheapest;
  for (const auto& [shape, levels] : stacks) {
    const Recompute level = levels.empty() ? Recompute::layer : levels[0];
    for (int higher = static_cast<int>(level) + 1; higher < kRecomputeLevels; ++higher) {
      const auto next = static_cast<Recompute>(higher);
      const int64_t freed = kept_bytes(shape, element_bytes, level) - kept_bytes(shape, element_bytes, next);
      const double added = repeated_flops(shape, next) - repeated_flops(shape, level);
      if (const double price = added / static_cast<double>(freed); freed > 0 && price < lowest) {
        lowest = price;
        cheapest = {levels, level, next};
      }
    }
  }
  return cheapest;
}

}  // namespace

int64_t sum_of_levels(const Saving& saving) {
  int64_t sum = 0;
  for (const auto* stack : {&saving.text, &saving.vision}) {
    for (const Recompute level : *stack) sum += static_cast<int64_t>(level);
  }
  return sum;
}

Saving choose_saving(const StepShape& step, const SavingRequest& request) {
  const auto fits = [&](const Saving& saving) { return peak_bytes(step, saving) <= request.budget_bytes; };
  if (delta_state_bytes(step.text) > 0 && request.level.value_or(Recompute::none) == Recompute::none &&
      !request.offloads.value_or(false)) {
    Saving fullest = uniform(step, Recompute::none, false);
    fullest.keeps_states = true;
    if (fits(fullest)) return fullest;
  }
  Saving leanest = uniform(step, request.level.value_or(Recompute::layer), false);
  leanest.offloads = request.offloads.value_or(!fits(leanest));
  if (request.level || leanest.offloads || !fits(leanest)) return leanest;

  Saving saving = uniform(step, Recompute::none, false);
  const std::array stacks{Stack{step.text, saving.text}, Stack{step.vision, saving.vision}};
  while (!fits(saving)) {
    const Raise raise = cheapest_raise(stacks, step.element_bytes);
    if (raise.blocks.empty()) break;
    size_t enough = raise.blocks.size();
    for (size_t too_few = 0; too_few + 1 < enough;) {
      const size_t middle = (too_few + enough) / 2;
      raise.apply_to(middle);
      (fits(saving) ? enough : too_few) = middle;
    }
    raise.apply_to(enough);
  }
  // The last one may have freed more than was needed.
  for (const Stack& stack : stacks) {
    Recompute needed = Recompute::none;  // by a later block, and so by the earlier ones that have it too
    for (auto level = stack.levels.rbegin(); level != stack.levels.rend(); ++level) {
      const Recompute enough = *level;
      if (enough == needed) continue;
      for (*level = Recompute::none; *level < enough && !fits(saving);)
        *level = static_cast<Recompute>(static_cast<int>(*level) + 1);
      if (*level == enough) needed = enough;
    }
  }
  return saving;
}

Gathering choose_gathering(const StepShape& step, const SavingRequest& request, const Gathered& gathered) {
  if (gathered.whole_bytes == 0 && gathered.block_bytes == 0) return Gathering::each_pass;
  const Saving roomy = choose_saving(step, request);
  const auto costs_at_most = [&](int64_t bytes, double levels) {
    if (bytes == 0) return false;
    const SavingRequest tighter{request.budget_bytes - bytes, request.level, request.offloads};
    const Saving tight = choose_saving(step, tighter);
    return peak_bytes(step, tight) <= tighter.budget_bytes && tight.offloads == roomy.offloads &&
           sum_of_levels(tight) - sum_of_levels(roomy) <= levels;
  };
  if (costs_at_most(gathered.whole_bytes, 0)) return Gathering::once;
  const double worth = kWorthRepeating * (step.text.blocks + step.vision.blocks);
  return costs_at_most(gathered.block_bytes, worth) ? Gathering::blocks_once : Gathering::each_pass;
}

}  // namespace tigon
