#include "layers/attention/decoding.h"

#include "kernels/cached_attention/cached_attention.h"
#include "kernels/sample/sample.h"

namespace tigon {

Array run_cached_attention(const Call& call, const Array& q, const Array& k, const Array& v, int64_t head_dim,
                           double scale, const DecodeInputs& decode) {
  const auto state = call.values<int32_t>(decode.state, "state", kSequenceFields * q.rows);
  const Array cache = call.output(decode.cache, "cache", kAnySize, 2 * k.cols);
  Array out = call.empty(q.rows, q.cols, q.dtype);
  CachedAttention op{
      q, k, v, cache, state.data, state.data + kActive * q.rows, head_dim, static_cast<float>(scale), out};
  call.require(decode.group_size > 0, "group_size is ", decode.group_size, ", but must be positive");
  op.group_size = decode.group_size;
  const MaxLengths lengths{decode.max_prompt_length, decode.max_seqlen};
  op.splits = call.on_backend([&](const auto& backend) { return splits_for(op, lengths, backend); });
  const int splits = op.splits.total();
  const auto partials =
      splits > 1 ? call.empty<float>({q.rows, op.heads(), splits, head_dim + 2}) : Values<float>{};
  op.partials = partials.data;
  call.launch(op);
  return out;
}

}  // namespace tigon
