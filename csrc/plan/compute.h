// How long a rank's kernels take. The constants are fitted to an H100; other GPUs scale by their peaks.
#pragma once

#include <array>
#include <numeric>

#include "plan/holdings.h"

namespace tigon {

enum Activity : size_t {
  kVision,
  kAttention,  // and the delta rule
  kProducts,   // all else in a text layer but its experts
  kExperts,
  kLoss,
  kRecompute,
  kOptimizer,
  kLaunches,  // while the GPU waits for the host
  kOffload,
  kCommunication,  // that nothing hides
  kBubble,
  kRollouts,
  kActivities,
};

struct Seconds : std::array<double, kActivities> {
  double total() const { return std::accumulate(begin(), end(), 0.0); }

  void add(const Seconds& other, double times) {
    for (size_t activity = 0; activity < kActivities; ++activity)
      (*this)[activity] += times * other[activity];
  }
};

// The forward and backward pass of one micro-batch, whose `step` has all the rank's blocks.
Seconds pass_seconds(const Job& job, const Sizes& sizes, const Holdings& holdings, const StepShape& step,
                     const Saving& saving);

// Clipping and AdamW.
double update_seconds(const Job& job, const Holdings& holdings);

}  // namespace tigon
