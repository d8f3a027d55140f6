// The attend stage of Qwen3.5: QK-norm, a partial rotation, causal attention, and a gate on its output.
// It takes [q | k | v] as projected, where each head of q is followed by its gates.
#include <utility>

#include "kernels/add/add.h"
#include "kernels/attention/attention.h"
#include "kernels/gate/gate.h"
#include "kernels/partial_rotary/partial_rotary.h"
#include "ops/attention/decoding.h"
#include "ops/attention/kernels.h"
#include "ops/sinks.h"

namespace tigon {
namespace {

class GatedHeads {
 public:
  GatedHeads(const Call& call, const Tensor& qkv, const Tensor& table, const std::vector<Tensor>& norms,
             int64_t heads, int64_t key_heads, double eps)
      : call_(call), qkv_(call.input(qkv, "qkv")), eps_(static_cast<float>(eps)) {
    require_even_sharing(call, heads, key_heads);
    size_ = qkv_.cols / (2 * (heads + key_heads));
    call.require(
        size_ * 2 * (heads + key_heads) == qkv_.cols && size_ > 0 && size_ % 8 == 0 && size_ <= kMaxHeadSize,
        "qkv is ", qkv_.cols, " wide, which is not 2 x ", heads, " + 2 x ", key_heads,
        " heads of a multiple of 8, up to ", kMaxHeadSize);
    q_width_ = heads * size_;
    k_width_ = key_heads * size_;
    table_ = call.input(table, "table", qkv_.rows);
    call.require(table_.dtype == DType::f32 && table_.cols % 2 == 0 && table_.cols <= size_, "table is ",
                 table_.cols, " wide in ", name_of(table_.dtype), ", but must be [cos | sin] in float32, ",
                 "and no wider than a head");
    call.require(norms.size() == 2, "norms must be the weights for q and k");
    q_weight_ = call.input(norms[0], "q_norm", 1, size_);
    k_weight_ = call.input(norms[1], "k_norm", 1, size_);
  }

  Array like_output() const { return call_.empty(qkv_.rows, q_width_, qkv_.dtype); }
  Array output(const Tensor& tensor, const char* name) const {
    return call_.cast(call_.input(tensor, name, qkv_.rows, q_width_), qkv_.dtype);
  }

  AttentionInputs inputs(const Tensor& cu_seqlens, int64_t max_seqlen, double scale) const {
    const auto [q, k] = rotated();
    return {q, k, v(qkv_), checked_cu_seqlens(call_, cu_seqlens, qkv_.rows), max_seqlen, size_, scale, true};
  }

  Array attend_cached(const Sequences& sequences, double scale) const {
    const auto [q, k] = rotated();
    return gated(run_cached_attention(call_, q, k, v(qkv_), size_, scale, sequences));
  }

  Array gated(const Array& out) const {
    Array y = like_output();
    call_.launch(GateForward{out, q(qkv_), size_, y});
    return y;
  }

  Array backward(const AttentionInputs& inputs, AttentionResults results, Sinks& sinks) const {
    Array grad = call_.empty(qkv_.rows, qkv_.cols, qkv_.dtype);
    const Array grad_y = std::exchange(results.grad_out, like_output());
    call_.launch(GateBackward{results.out, q(qkv_), size_, grad_y, results.grad_out, q(grad)});
    const auto [grad_q, grad_k] = new_queries_and_keys();
    const auto grads = run_attention_backward(call_, inputs, results, {grad_q, grad_k, v(grad)});
    if (grads.v.data != v(grad).data) call_.launch(Add{.a = grads.v, .out = v(grad)});
    turn_back(queries(), grads.q, q(grad), sinks.take(q_weight_));
    turn_back(keys(), grads.k, k(grad), sinks.take(k_weight_));
    return grad;
  }

 private:
  Array q(const Array& all) const { return all.columns(0, 2 * q_width_); }
  Array k(const Array& all) const { return all.columns(2 * q_width_, k_width_); }
  Array v(const Array& all) const { return all.columns(2 * q_width_ + k_width_, k_width_); }
  PartialRotation queries() const { return {q(qkv_), 2 * size_, q_weight_, table_, eps_}; }
  PartialRotation keys() const { return {k(qkv_), size_, k_weight_, table_, eps_}; }

  std::pair<Array, Array> new_queries_and_keys() const {
    return {like_output(), call_.empty(qkv_.rows, k_width_, qkv_.dtype)};
  }

  std::pair<Array, Array> rotated() const {
    const auto [q, k] = new_queries_and_keys();
    call_.launch(PartialRotateForward{queries(), q});
    call_.launch(PartialRotateForward{keys(), k});
    return {q, k};
  }

  void turn_back(const PartialRotation& rotation, const Array& grad_out, const Array& grad_x,
                 const Sink& sink) const {
    constexpr int64_t kWarpsPerMultiprocessor = 32;
    const int64_t slices =
        call_.gpu() != nullptr ? kWarpsPerMultiprocessor * call_.gpu()->multiprocessors : qkv_.rows / 16 + 1;
    const Array partials = call_.empty(slices, size_, DType::f32);
    call_.launch(PartialRotateBackward{rotation, grad_out, grad_x, partials});
    sum_rows(call_, partials, sink);
  }

  const Call& call_;
  Array qkv_;
  Array table_;
  Array q_weight_;
  Array k_weight_;
  int64_t size_;
  int64_t q_width_;
  int64_t k_width_;
  float eps_;
};

// Returns the gated output, the output before its gate, the log-sums, and the rotated keys.
// Given the middle two from an earlier call, it does not attend again, and returns the first alone.
std::tuple<Tensor, Tensor, Tensor, Tensor> gated_attend_forward(const Tensor& qkv, const Tensor& table,
                                                                const std::vector<Tensor>& norms,
                                                                const Tensor& cu_seqlens, int64_t max_seqlen,
                                                                int64_t query_heads, int64_t key_heads,
                                                                double eps, double scale,
                                                                const OptionalTensor& known) {
  const Call call("gated_attend", qkv);
  const GatedHeads heads(call, qkv, table, norms, query_heads, key_heads, eps);
  if (known)
    return {call.result(heads.gated(heads.output(*known, "known"))), call.nothing(), call.nothing(),
            call.nothing()};
  const AttentionInputs inputs = heads.inputs(cu_seqlens, max_seqlen, scale);
  const auto [out, lse] = run_attention(call, inputs);
  return {call.result(heads.gated(heads.output(out, "out"))), out, lse, call.result(inputs.k)};
}

Tensor gated_attend_step(const Tensor& qkv, const Tensor& table, const std::vector<Tensor>& norms,
                         const Tensor& state, const Tensor& cache, int64_t max_seqlen, int64_t query_heads,
                         int64_t key_heads, double eps, double scale) {
  const Call call("gated_attend_step", qkv);
  const GatedHeads heads(call, qkv, table, norms, query_heads, key_heads, eps);
  return call.result(heads.attend_cached({state, cache, max_seqlen}, scale));
}

Tensor gated_attend_backward(const Tensor& grad_y, const Tensor& out_in, const Tensor& log_sums_in,
                             const Tensor& qkv, const Tensor& table, const std::vector<Tensor>& norms,
                             const Tensor& cu_seqlens, int64_t max_seqlen, int64_t query_heads,
                             int64_t key_heads, double eps, double scale, bool deterministic,
                             const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes) {
  const Call call("gated_attend_backward", grad_y);
  const GatedHeads heads(call, qkv, table, norms, query_heads, key_heads, eps);
  const Array out = heads.output(out_in, "out");
  const auto lse = call.values<float>(log_sums_in, "lse", query_heads * out.rows);
  Sinks sinks(call, tensors, modes);
  return call.result(heads.backward(heads.inputs(cu_seqlens, max_seqlen, scale),
                                    {out, lse, heads.output(grad_y, "grad_y"), deterministic}, sinks));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<gated_attend_forward>(
      library,
      "gated_attend_forward(Tensor qkv, Tensor table, Tensor[] norms, Tensor cu_seqlens, int max_seqlen, int "
      "heads, "
      "int key_heads, float eps, float scale, Tensor? known) -> (Tensor, Tensor, Tensor, Tensor)");
  define<gated_attend_step>(library,
                            "gated_attend_step(Tensor qkv, Tensor table, Tensor[] norms, Tensor state, "
                            "Tensor(a!) cache, int max_seqlen, "
                            "int heads, int key_heads, float eps, float scale) -> Tensor");
  define<gated_attend_backward>(
      library,
      "gated_attend_backward(Tensor grad_y, Tensor out, Tensor lse, Tensor qkv, Tensor table, Tensor[] "
      "norms, Tensor cu_seqlens, int max_seqlen, int heads, int key_heads, float eps, float scale, bool "
      "deterministic, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
