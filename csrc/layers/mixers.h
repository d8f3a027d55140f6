// The blocks in which tokens see each other. Each takes the concatenated outputs of its input projections,
// and passes the residual on. For decoding, each also has a step of one token a row, which updates its cache.
#pragma once

#include "layers/attention/decoding.h"
#include "layers/block.h"

namespace tigon {

// The parameters are the QK-norm's two weights, or two Nones.
std::unique_ptr<Block> make_attention(const AttentionSpec& spec, Parameters& parameters);
Array attention_step(const Call& call, const AttentionSpec& spec, const Tensor& qkv, const Tensor& table,
                     const std::vector<OptionalTensor>& norms, const DecodeInputs& decode);
// Returns [q | k] after the QK-norm and RoPE.
Array rotated_qk(const Call& call, const AttentionSpec& spec, const Tensor& qkv, const Tensor& table,
                 const std::vector<OptionalTensor>& norms);

// The parameters are the QK-norm's two weights.
std::unique_ptr<Block> make_gated_attention(const AttentionSpec& spec, Parameters& parameters);
Array gated_attention_step(const Call& call, const AttentionSpec& spec, const Tensor& qkv,
                           const Tensor& table, const std::vector<Tensor>& norms, const DecodeInputs& decode);

// The parameters are the convolution's taps, a_log, dt_bias and the gated norm's weight.
std::unique_ptr<Block> make_delta_rule(const DeltaRuleSpec& spec, Parameters& parameters);
Tensor delta_step(const Call& call, const DeltaRuleSpec& spec, const Tensor& projected,
                  const std::vector<Tensor>& weights, const Tensor& conv_state, const Tensor& state);

}  // namespace tigon
