// Finds a job's best settings among layouts, micro-batches, pipeline splits, recomputation and offloading.
#pragma once

#include "plan/forecast.h"

namespace tigon {

struct Choice {
  size_t layout = 0;  // among those given
  std::vector<int64_t> stages;
  int64_t units = 0;  // in a micro-batch
  bool offloads_optimizer = false;
  Forecast forecast;
};

// At most `count`, the best first, and no two that differ only in detail. A setting that is less plain, or
// further from what was asked, must be faster by a margin. If none fits, it gives the one that lacks least.
// The micro-batches come smallest first.
std::vector<Choice> search(const Job& job, std::span<const Layout> layouts,
                           std::span<const MicroBatch> micro_batches, size_t count);

}  // namespace tigon
