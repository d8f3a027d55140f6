// Estimates the memory and the time of one setting.
#pragma once

#include "plan/time/communication.h"

namespace tigon {

// A layout whose stages are decided, and the parameters that its pipeline's ranks then hold.
struct Partition {
  Layout layout;
  std::vector<RankParameters> ranks;
  std::vector<int64_t> counts;  // how many ranks are like each of those
};

struct Setting {
  const Partition* partition = nullptr;
  const MicroBatch* micro_batch = nullptr;
  bool offloads_optimizer = false;
};

struct Estimate {
  // These describe the fullest rank, in the largest micro-batch.
  Bytes bytes{};
  double host_bytes = 0;
  double missing_bytes = 0;  // 0 if the setting fits
  ActivationPlan activations;
  double state_bytes = 0;  // the part of the activations that `saves_states` and `saves_inputs` add
  GatherPolicy gather_policy = GatherPolicy::each_pass;
  // These describe the slowest rank, in a step of typical micro-batches.
  Seconds seconds{};
  int64_t micro_batches = 0;

  // A run gives up its FP8 cache and the mixers' states before anything else.
  double needed_bytes() const { return bytes.total() - bytes[kFp8] - state_bytes; }

  TIGON_FIELDS(bytes, host_bytes, missing_bytes, activations, gather_policy, seconds, micro_batches)
};

// The shape of a micro-batch with all of a rank's blocks.
StepShape shape_on(const Job& job, const Layout& layout, const RankParameters& parameters,
                   const BatchShape& batch);

Estimate estimate(const Job& job, const Setting& setting);

// A cheap bound: a time that the setting cannot beat, and the memory that it lacks at its leanest.
Estimate best_case(const Job& job, const Setting& setting);

}  // namespace tigon
