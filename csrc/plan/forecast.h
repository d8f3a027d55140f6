// The memory and the time of one setting.
#pragma once

#include "plan/traffic.h"

namespace tigon {

enum Store : size_t { kWeights, kGradients, kOptimizerState, kActivations, kBuffers, kCache, kFp8, kStores };

// A pipeline's layers, and what its ranks then hold.
struct Division {
  Sizes sizes;
  std::vector<int64_t> stages;
  std::vector<Holdings> ranks;
  std::vector<int64_t> counts;  // of the ranks that are like each
};

struct Setting {
  const Division* division = nullptr;
  const MicroBatch* micro_batch = nullptr;
  bool offloads_optimizer = false;
};

struct Forecast {
  // Of the fullest rank, in the largest micro-batch.
  std::array<double, kStores> bytes{};
  double host_bytes = 0;
  double missing_bytes = 0;  // if it does not fit
  Saving saving;
  Gathering gathering = Gathering::each_pass;
  // Of the slowest rank, in a step of typical micro-batches.
  Seconds seconds{};
  int64_t turns = 0;  // micro-batches

  double peak_bytes() const { return std::accumulate(bytes.begin(), bytes.end(), 0.0); }
  // A run gives FP8's extras up before anything else.
  double needed_bytes() const { return peak_bytes() - bytes[kFp8]; }
};

// The shape of a micro-batch with all of a rank's blocks.
StepShape shape_on(const Job& job, const Sizes& sizes, const Holdings& holdings, const Load& load);

Forecast forecast(const Job& job, const Setting& setting);

// Quickly, a time that the setting cannot beat, and the memory that it lacks at its leanest.
Forecast best_case(const Job& job, const Setting& setting);

}  // namespace tigon
