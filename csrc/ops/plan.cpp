// The memory model's operator. A shape comes as its fields in order. See plan/.
#include <algorithm>
#include <array>
#include <bit>

#include "ops/call.h"
#include "plan/saving.h"

namespace tigon {
namespace {

StepShape step_shape(const std::vector<int64_t>& fields) {
  std::array<int64_t, sizeof(StepShape) / sizeof(int64_t)> all{};
  require(fields.size() == all.size() && std::ranges::min(fields) >= 0, "tigon.plan_saving: shape needs ",
          all.size(), " sizes, none of them negative");
  std::ranges::copy(fields, all.begin());
  return std::bit_cast<StepShape>(all);
}

// Returns the text layers' levels and then the vision blocks', whether they offload, and the peak bytes.
std::tuple<std::vector<int64_t>, bool, int64_t> plan_saving(const std::vector<int64_t>& shape, int64_t budget,
                                                            std::optional<int64_t> level,
                                                            std::optional<bool> offloads) {
  require(!level || (*level >= 0 && *level < kRecomputeLevels), "tigon.plan_saving: level must be from 0 to ",
          kRecomputeLevels - 1);
  const StepShape step = step_shape(shape);
  const Saving saving = choose_saving(
      step, {budget, level ? std::optional(static_cast<Recompute>(*level)) : std::nullopt, offloads});
  std::vector<int64_t> levels;
  for (const auto* stack : {&saving.text, &saving.vision}) {
    for (const Recompute each : *stack) levels.push_back(static_cast<int64_t>(each));
  }
  return {levels, saving.offloads, peak_bytes(step, saving)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<plan_saving>(
      library, "plan_saving(int[] shape, int budget, int? level, bool? offloads) -> (int[], bool, int)");
}

}  // namespace tigon
