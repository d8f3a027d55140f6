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
  op.splits =
      call.on_backend([&](const auto& backend) { return num_splits_for(op, decode.max_seqlen, backend); });
  const auto partials =
      op.splits > 1 ? call.empty<float>({q.rows, op.heads(), op.splits, head_dim + 2}) : Values<float>{};
  op.partials = partials.data;
  call.launch(op);
  return out;
}

}  // namespace tigon
