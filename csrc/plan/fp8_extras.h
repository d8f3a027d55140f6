// What FP8 holds in spare memory to go faster. Runs and forecasts choose it by the same rules.
#pragma once

#include <span>
#include <vector>

#include "plan/holdings.h"

namespace tigon {

// Here and below, `unused_bytes` is what the largest micro-batch leaves.
bool fp8_may_hold(double bytes, double unused_bytes);

// Divides micro-batches into runs that write the experts' gradients once, and returns the runs' lengths.
// `bytes` is what each one's operands take while they wait.
std::vector<int64_t> fp8_runs(std::span<const double> bytes, double unused_bytes);

struct Fp8Extras {
  bool has_copies = false;  // of the weights, which are otherwise quantised at each use
  double bank_writes = 1;   // the share of micro-batches that write the experts' gradients
  double bytes = 0;
};

// Up to `may_wait` micro-batches follow each other.
Fp8Extras choose_fp8_extras(const Job& job, const Sizes& sizes, const Holdings& holdings,
                            const StackShape& text, double unused_bytes, int64_t may_wait);

}  // namespace tigon
