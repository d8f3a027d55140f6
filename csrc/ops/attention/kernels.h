// Chooses the kernels that attend: ours for Hopper, PyTorch's for other 16-bit work on a GPU, or the plain
// ones.
#pragma once

#include "ops/call.h"

namespace tigon {

struct AttentionInputs {
  Array q;
  Array k;
  Array v;
  Values<int32_t> cu_seqlens;
  int64_t max_seqlen;
  int64_t head_size;
  double scale;
  bool causal;
};

struct AttentionGradients {
  Array q;
  Array k;
  Array v;
};

struct AttentionResults {
  Array out;
  Values<float> lse;
  Array grad_out;
  bool deterministic;
};

void require_even_sharing(const Call& call, int64_t heads, int64_t key_heads);
Values<int32_t> checked_cu_seqlens(const Call& call, const Tensor& tensor, int64_t tokens);

// Returns the output, [T, H d], and the softmax's log-sums, [H, T].
std::tuple<Tensor, Tensor> run_attention(const Call& call, const AttentionInputs& inputs);
// Each gradient is written to its place, or returned in a buffer of its own, which may be fp32.
AttentionGradients run_attention_backward(const Call& call, const AttentionInputs& inputs,
                                          const AttentionResults& results, const AttentionGradients& places);

}  // namespace tigon
