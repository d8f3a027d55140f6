// Finds a job's best settings among layouts, micro-batches, pipeline splits, recomputation and offloading.
#pragma once

#include "plan/estimate.h"

namespace tigon {

struct Choice {
  size_t layout_index = 0;  // among the layouts that were given
  std::vector<int64_t> stages;
  int64_t micro_batch_size = 0;
  bool offloads_optimizer = false;
  Estimate estimate;

  TIGON_FIELDS(layout_index, stages, micro_batch_size, offloads_optimizer, estimate)
};

// Returns at most `count` choices, the best first, and no two that differ only in detail. A setting that is
// more complex, or further from what was requested, must be faster by a margin. If no setting fits, the one
// that lacks the least memory is returned. The micro-batches must come smallest first.
std::vector<Choice> search(const Job& job, std::span<const Layout> layouts,
                           std::span<const MicroBatch> micro_batches, size_t count);

}  // namespace tigon
