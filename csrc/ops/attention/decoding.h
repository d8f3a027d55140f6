#pragma once

#include "ops/call.h"

namespace tigon {

// The sequences being decoded, as kernels/sample/sample.h lays out their state, and one layer's cache.
struct Sequences {
  const Tensor& state;
  const Tensor& cache;
  int64_t max_seqlen;
};

// On rotated q and k. The new keys and values join the cache.
Array run_cached_attention(const Call& call, const Array& q, const Array& k, const Array& v,
                           int64_t head_size, double scale, const Sequences& sequences);

}  // namespace tigon
