#pragma once

#include "layers/call.h"

namespace tigon {

// The state of the sequences being decoded, laid out as in kernels/sample/sample.h, and one layer's KV cache.
struct DecodeInputs {
  const Tensor& state;
  const Tensor& cache;
  int64_t max_seqlen;
  int64_t max_prompt_length;
  int64_t group_size;
};

// Runs decode attention and appends the new keys and values to the KV cache. RoPE must already be applied to
// q and k.
Array run_cached_attention(const Call& call, const Array& q, const Array& k, const Array& v, int64_t head_dim,
                           double scale, const DecodeInputs& decode);

}  // namespace tigon
