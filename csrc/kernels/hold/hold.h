// Occupies whole SMs, as a collective's kernel does, so that one GPU can show what overlapping it costs.
#pragma once

#include "core/backend.h"

namespace tigon {

// The kernel holds `count` SMs until `*release` is not 0, or until `max_seconds` have passed. Like NCCL's
// kernels on Hopper, its blocks form clusters of four where their number allows.
struct HoldMultiprocessors {
  int count;
  const int32_t* release;
  double max_seconds;
};
void run(const HoldMultiprocessors& op, const Gpu& gpu);

}  // namespace tigon
