// The operator that samples each sequence's next token.
#include "kernels/sample/sample.h"

#include <cmath>

#include "layers/call.h"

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

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<sample>(library,
                 "sample(Tensor logits, Tensor(a!) state, Tensor stop_tokens, float temperature, int top_k, "
                 "float top_p, Tensor(b!) tokens, Tensor(c!) log_probs) -> ()");
}

}  // namespace tigon
