// Chooses what each block keeps, so that a micro-batch fits and repeats as little as it can.
#pragma once

#include <optional>

#include "plan/memory.h"

namespace tigon {

// What is left out is chosen.
struct SavingRequest {
  int64_t budget_bytes = 0;
  std::optional<Recompute> level;
  std::optional<bool> offloads;
};

// Offloading is the last resort, and by itself goes with whole layers, whose inputs alone are small enough to
// travel while a layer computes. If nothing fits, the result is what needs least.
Saving choose_saving(const StepShape& step, const SavingRequest& request);

}  // namespace tigon
