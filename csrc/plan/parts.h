// The parts into which an estimate divides memory and time. Their names are those that `tigon plan` prints.
#pragma once

#include <array>
#include <numeric>

#include "core/fields.h"

namespace tigon {

enum MemoryPart : size_t { kWeights, kGradients, kOptimizerState, kActivations, kBuffers, kKvCache, kFp8 };
constexpr Names<7> names_of(MemoryPart) {
  return {"weights", "gradients", "optimizer", "activations", "buffers", "cache", "fp8"};
}

enum TimePart : size_t {
  kVision,
  kAttention,  // and the delta rule
  kDense,      // all else in a text layer but its routed experts
  kExperts,
  kLoss,
  kRecompute,
  kOptimizer,
  kLaunches,  // while the GPU waits for the host
  kOffload,
  kCommunication,  // that compute does not hide
  kBubble,
  kRollouts,
};
constexpr Names<12> names_of(TimePart) {
  return {"vision",    "attention", "products", "experts",       "loss",   "recompute",
          "optimizer", "launches",  "offload",  "communication", "bubble", "rollouts"};
}

// An amount for each part.
template <class Part>
struct Breakdown : std::array<double, names_of(Part{}).size()> {
  using Index = Part;

  const std::array<double, names_of(Part{}).size()>& as_array() const { return *this; }
  double total() const { return std::accumulate(this->begin(), this->end(), 0.0); }

  void add(const Breakdown& other, double times) {
    for (size_t part = 0; part < this->size(); ++part) (*this)[part] += times * other[part];
  }
};

using Bytes = Breakdown<MemoryPart>;
using Seconds = Breakdown<TimePart>;

}  // namespace tigon
