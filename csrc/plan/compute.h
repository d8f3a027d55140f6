// How long a rank's kernels take. The constants are fitted to an H100; other GPUs scale by their peaks.
#pragma once

#include <array>
#include <numeric>

#include "plan/fp8_extras.h"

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
                     const Saving& saving, const Fp8Extras& extras);

// Whether CUDA graphs replay a stack that has such rows.
bool replays(const Job& job, const Sizes& sizes, const StackShape& shape, const Matrices& matrices);

// Clipping and AdamW, and making the FP8 copies.
double update_seconds(const Job& job, const Sizes& sizes, const Holdings& holdings, const Fp8Extras& extras,
                      bool is_on_host);

}  // namespace tigon
