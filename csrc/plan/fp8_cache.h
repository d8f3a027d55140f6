// Which weights run in FP8, and what FP8 caches in spare memory to go faster. Runs and estimates choose the
// caches by the same rules.
#pragma once

#include <span>
#include <vector>

#include "plan/parameters.h"

namespace tigon {

// The shares of a stack's weights that run in FP8.
struct Fp8Shares {
  double dense = 0;
  double experts = 0;
};
Fp8Shares fp8_shares(const StackShape& stack, const Matrices& matrices);

// Here and below, `unused_bytes` is the memory that the largest micro-batch leaves free.
bool fp8_may_hold(double bytes, double unused_bytes);

// Divides micro-batches into runs that share one wgrad GEMM for the experts, and returns the runs' lengths.
// `bytes` is what each micro-batch's operands take while that GEMM is deferred.
std::vector<int64_t> fp8_runs(std::span<const double> bytes, double unused_bytes);

struct Fp8Cache {
  bool has_copies = false;        // Without FP8 copies, the weights are quantised at each use.
  double trained_copied = 0;      // the trained elements that have copies
  double expert_wgrad_share = 1;  // the share of micro-batches that write the experts' gradients
  double bytes = 0;
};

// Up to `max_run` consecutive micro-batches may share a wgrad GEMM.
Fp8Cache choose_fp8_cache(const Layout& layout, const RankParameters& parameters, const StackShape& text,
                          double unused_bytes, int64_t max_run);

}  // namespace tigon
