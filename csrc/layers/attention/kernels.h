// Chooses the attention kernels: those of the kernel table if they support the inputs, PyTorch's
// FlashAttention for other 16-bit inputs on a GPU, or the plain kernels.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/rotary/rotary.h"
#include "layers/block.h"

namespace tigon {

struct AttentionInputs {
  Array q;
  Array k;
  Array v;
  Values<int32_t> cu_seqlens;
  int64_t max_seqlen;
  int64_t head_dim;
  double scale;
  bool causal;
  // If samples share rows, these say where each sample's own begin. A sample attends to its whole prefix, so
  // the kernels get a copy of k and v for each token. They get each query once.
  Values<int32_t> cu_seqlens_q;
  const ForestIndices* forest = nullptr;
};

struct AttentionGradients {
  Array q;
  Array k;
  Array v;
};

struct AttentionBackwardInputs {
  Array out;
  Values<float> lse;
  Array grad_out;
  bool deterministic;
  std::optional<Epilogue> preprocessed;  // that of `preprocess_epilogue`, if it ran
};

AttentionInputs attention_inputs(const Call& call, const LayerBatch& batch, const Array& q, const Array& k,
                                 const Array& v, int64_t head_dim, double scale, bool causal);
Attention kernel_for(const AttentionInputs& inputs, const Array& out, float* lse);
void require_valid_gqa(const Call& call, int64_t heads, int64_t kv_heads);
Values<int32_t> checked_cu_seqlens(const Call& call, const Tensor& tensor, int64_t tokens);

// Returns the output, [T, H d], and the log-sum-exp, [H, T].
std::tuple<Tensor, Tensor> run_attention(const Call& call, const AttentionInputs& inputs);
// Does the same for a layer's forward pass, unless that repeats one which kept its results. Only then is
// `make_inputs` not called.
template <class MakeInputs>
std::tuple<Tensor, Tensor> attend_once(LayerCall& layer, const MakeInputs& make_inputs) {
  LayerResults& kept = layer.results;
  if (kept.attention && kept.lse) return {*kept.attention, *kept.lse};
  const TraceRange range("softmax attention");
  auto results = run_attention(layer.call, make_inputs());
  if (layer.options.keeps_attention) std::tie(kept.attention, kept.lse) = results;
  return results;
}
// Returns the pass with which the backward kernels begin, for the GEMM that computes `out`'s gradient to run.
std::optional<Epilogue> preprocess_epilogue(const Call& call, const AttentionInputs& inputs, const Array& out,
                                            bool deterministic);
// Each gradient is either written to its destination or returned in a new buffer, which may be fp32.
AttentionGradients run_attention_backward(const Call& call, const AttentionInputs& inputs,
                                          const AttentionBackwardInputs& backward,
                                          const AttentionGradients& destinations);
// Takes the gradients of q and k back through RoPE and the QK-norm, whose weights' sinks come next.
void rotate_backward(const Call& call, const Rotation& rotation, const AttentionGradients& grads,
                     const Matrix& grad_qk, Sinks& sinks);

}  // namespace tigon
