#include "plan/saving.h"

#include <array>
#include <cmath>

namespace tigon {
namespace {

Saving uniform(const StepShape& step, Recompute level, bool offloads) {
  return {std::vector(step.text.blocks, level), std::vector(step.vision.blocks, level), offloads};
}

struct Stack {
  const StackShape& shape;
  std::vector<Recompute>& levels;
};

// Raises the block that frees memory at the lowest price. Among equals that is the earliest, whose tensors
// are held longest.
bool raise_cheapest(const std::array<Stack, 2>& stacks, int64_t element_bytes) {
  double lowest = INFINITY;
  Recompute* block = nullptr;
  Recompute target{};
  for (const auto& [shape, levels] : stacks) {
    for (Recompute& level : levels) {
      for (int higher = static_cast<int>(level) + 1; higher < kRecomputeLevels; ++higher) {
        const auto next = static_cast<Recompute>(higher);
        const int64_t freed =
            kept_bytes(shape, element_bytes, level) - kept_bytes(shape, element_bytes, next);
        const double added = repeated_flops(shape, next) - repeated_flops(shape, level);
        if (const double price = added / static_cast<double>(freed); freed > 0 && price < lowest) {
          lowest = price;
          block = &level;
          target = next;
        }
      }
    }
  }
  if (block != nullptr) *block = target;
  return block != nullptr;
}

}  // namespace

Saving choose_saving(const StepShape& step, const SavingRequest& request) {
  const auto fits = [&](const Saving& saving) { return peak_bytes(step, saving) <= request.budget_bytes; };
  Saving leanest = uniform(step, request.level.value_or(Recompute::layer), false);
  leanest.offloads = request.offloads.value_or(!fits(leanest));
  if (request.level || leanest.offloads || !fits(leanest)) return leanest;

  Saving saving = uniform(step, Recompute::none, false);
  const std::array stacks{Stack{step.text, saving.text}, Stack{step.vision, saving.vision}};
  while (!fits(saving) && raise_cheapest(stacks, step.element_bytes)) {
  }
  // The last one may have freed more than was needed.
  for (const Stack& stack : stacks) {
    for (auto level = stack.levels.rbegin(); level != stack.levels.rend(); ++level) {
      const Recompute enough = *level;
      for (*level = Recompute::none; *level < enough && !fits(saving);)
        *level = static_cast<Recompute>(static_cast<int>(*level) + 1);
    }
  }
  return saving;
}

}  // namespace tigon
