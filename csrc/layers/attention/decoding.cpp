// The operators that only decoding needs: attention over the KV cache, and token sampling.
#include "layers/attention/decoding.h"

#include <cmath>

#include "kernels/cached_attention/cached_attention.h"
#include "kernels/sample/sample.h"

namespace tigon {
namespace {

template <class T>
Values<T> in_place(const Call& call, const Tensor& tensor, const char* name, int64_t size) {
  call.require(tensor.is_contiguous(), name, " is written in place, so it must be contiguous");
  return call.values<T>(tensor, name, size);
}

void sample(const Tensor& logits_in, const Tensor& state_in, const Tensor& stop_tokens_in, double temperature,
            int64_t top_k, double top_p, const Tensor& tokens_in, const Tensor& log_probs_in) {
  const Call call("sample", logits_in);
  const Array logits = call.input(logits_in, "logits");
  call.require(logits.cols < (1 << 24), "a vocabulary of ", logits.cols, " is too large");
  call.require(temperature >= 0 && std::isfinite(temperature), "temperature is ", temperature,
               ", but must be 0 or more");
  call.require(top_k >= 0 && top_p > 0 && top_p <= 1, "top_k must be 0 or more, and top_p in (0, 1]");
  call.require(tokens_in.dim() == 2, "tokens must be [rows, max_new_tokens]");
  const int64_t max_new_tokens = tokens_in.size(1);
  const auto state = in_place<int32_t>(call, state_in, "state", kSequenceFields * logits.rows);
  const auto tokens = in_place<int32_t>(call, tokens_in, "tokens", logits.rows * max_new_tokens);
  const auto log_probs = in_place<float>(call, log_probs_in, "log_probs", tokens.size);
  const auto stop_tokens = call.values<int32_t>(stop_tokens_in, "stop_tokens");
  const Sampling sampling{static_cast<float>(temperature), top_k, static_cast<float>(top_p)};
  call.launch(Sample{logits, sampling, stop_tokens.data, stop_tokens.size, state.data, max_new_tokens,
                     tokens.data, log_probs.data});
}

}  // namespace

Array run_cached_attention(const Call& call, const Array& q, const Array& k, const Array& v, int64_t head_dim,
                           double scale, const DecodeInputs& decode) {
  const auto state = call.values<int32_t>(decode.state, "state", kSequenceFields * q.rows);
  const Array cache = call.output(decode.cache, "cache", kAnySize, 2 * k.cols);
  Array out = call.empty(q.rows, q.cols, q.dtype);
  CachedAttention op{
      q, k, v, cache, state.data, state.data + kActive * q.rows, head_dim, static_cast<float>(scale), out};
  op.splits =
      call.on_backend([&](const auto& backend) { return num_splits_for(op, decode.max_seqlen, backend); });
  const auto partials =
      op.splits > 1 ? call.empty<float>({q.rows, op.heads(), op.splits, head_dim + 2}) : Values<float>{};
  op.partials = partials.data;
  call.launch(op);
  return out;
}

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<sample>(library,
                 "sample(Tensor logits, Tensor(a!) state, Tensor stop_tokens, float temperature, int top_k, "
                 "float top_p, Tensor(b!) tokens, Tensor(c!) log_probs) -> ()");
}

}  // namespace tigon
