// Chooses what each block keeps, so that a micro-batch fits and repeats as little as it can.
#pragma once

#include <optional>

#include "plan/memory.h"

namespace tigon {

// 0 if no block repeats a product.
int64_t sum_of_levels(const Saving& saving);

// What is left out is chosen.
struct SavingRequest {
  int64_t budget_bytes = 0;
  std::optional<Recompute> level;
  std::optional<bool> offloads;
};

// The delta rule's states free the most for their cost, and so go first. Offloading is the last resort, and
// by itself goes with whole layers, whose inputs alone are small enough to travel while a layer computes. If
// nothing fits, the result is what needs least.
Saving choose_saving(const StepShape& step, const SavingRequest& request);

// How often sharded weights are gathered. Unless that is once a step, each micro-batch reduces gradients.
enum class Gathering : int32_t { each_pass, blocks_once, once };

// What staying gathered takes. Zero where it is not on offer.
struct Gathered {
  int64_t whole_bytes = 0;  // with the gradients
  int64_t block_bytes = 0;

  int64_t bytes(Gathering gathering) const {
    return gathering == Gathering::once ? whole_bytes : gathering == Gathering::blocks_once ? block_bytes : 0;
  }
};

// All stays if that repeats nothing more, and the blocks if it repeats little.
Gathering choose_gathering(const StepShape& step, const SavingRequest& request, const Gathered& gathered);

}  // namespace tigon
