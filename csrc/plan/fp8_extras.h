// What FP8 holds in spare memory to go faster, as train/fp8_memory.py chooses it.
#pragma once

#include "plan/holdings.h"

namespace tigon {

struct Fp8Extras {
  bool has_copies = false;  // of the weights, which are otherwise quantised at each use
  double bank_writes = 1;   // the share of micro-batches that write the experts' gradients
  double bytes = 0;
};

// `unused_bytes` is what the largest micro-batch leaves. Up to `may_wait` micro-batches follow each other.
Fp8Extras choose_fp8_extras(const Job& job, const Sizes& sizes, const Holdings& holdings,
                            const StackShape& text, double unused_bytes, int64_t may_wait);

}  // namespace tigon
