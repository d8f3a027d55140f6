// The attend stage: QK-norm, rotation and attention, on the projected [q | k | v].
// It keeps one [q | k | v] and its output. After a QK-norm, q and k are rotated again for the backward pass.
#include "kernels/attention/attention.h"

#include "kernels/add/add.h"
#include "kernels/rotary/rotary.h"
#include "ops/attention/decoding.h"
#include "ops/attention/kernels.h"
#include "ops/sinks.h"

namespace tigon {
namespace {

class Heads {
 public:
  Heads(const Call& call, const Tensor& qkv, const OptionalTensor& table,
        const std::vector<OptionalTensor>& norms, int64_t heads, int64_t key_heads, double eps)
      : call_(call),
        qkv_(call.input(qkv, "qkv")),
        heads_(heads),
        key_heads_(key_heads),
        eps_(static_cast<float>(eps)) {
    require_even_sharing(call, heads, key_heads);
    size_ = qkv_.cols / (heads + 2 * key_heads);
    call.require(size_ * (heads + 2 * key_heads) == qkv_.cols && size_ <= kMaxHeadSize, "qkv is ", qkv_.cols,
                 " wide, which is not ", heads, " + 2 x ", key_heads, " heads of at most ", kMaxHeadSize);
    call.require(norms.size() == 2 && norms[0].has_value() == norms[1].has_value(),
                 "norms must be both weights or two Nones");
    call.require(table || !norms[0], "QK-norm is part of the rotation, so it needs a table");
    call.require(!table || size_ % 8 == 0, "the head size is ", size_,
                 ", but rotation needs a multiple of 8");
    table_ = call.input(table, "table", qkv_.rows, size_);
    call.require(table_.dtype == DType::f32, "table is ", name_of(table_.dtype),
                 ", but angles must stay in float32");
    q_weight_ = call.input(norms[0], "q_norm", 1, size_);
    k_weight_ = call.input(norms[1], "k_norm", 1, size_);
  }

  const Array& qkv() const { return qkv_; }
  int64_t q_width() const { return heads_ * size_; }
  int64_t k_width() const { return key_heads_ * size_; }

  // Without a norm the backward pass needs only what the rotation made, so that can be kept instead of qkv.
  bool can_replace_input() const { return table_.owner && !q_weight_.owner; }
  void mark_rotated() { is_rotated_ = true; }
  void replace_input() {
    const Array all = call_.empty(qkv_.rows, qkv_.cols, qkv_.dtype);
    call_.launch(RotateForward{rotation(), qk(all)});
    call_.launch(Add{.a = v(qkv_), .out = v(all)});
    qkv_ = all;
    mark_rotated();
  }

  // Returns [q | k].
  Array rotated() const {
    if (!table_.owner || is_rotated_) return qk(qkv_);
    Array out = call_.empty(qkv_.rows, q_width() + k_width(), qkv_.dtype);
    call_.launch(RotateForward{rotation(), out});
    return out;
  }

  AttentionInputs inputs(const Tensor& starts_in, int64_t max_seqlen, double scale, bool causal) const {
    const auto cu_seqlens = checked_cu_seqlens(call_, starts_in, qkv_.rows);
    const Array turned = rotated();
    return {turned.columns(0, q_width()),
            turned.columns(q_width(), k_width()),
            v(qkv_),
            cu_seqlens,
            max_seqlen,
            size_,
            scale,
            causal};
  }

  Array attend_cached(const Sequences& sequences, double scale) const {
    const Array turned = rotated();
    return run_cached_attention(call_, turned.columns(0, q_width()), turned.columns(q_width(), k_width()),
                                v(qkv_), size_, scale, sequences);
  }

  // Where each gradient may be written at once, so that it needs no copy.
  AttentionGradients places(const Array& grad) const {
    return {grad.columns(0, q_width()), grad.columns(q_width(), k_width()), v(grad)};
  }

  void backward(const AttentionGradients& grads, const Array& grad, Sinks& sinks) const {
    const Sink q_sink = sinks.take(q_weight_);
    const Sink k_sink = sinks.take(k_weight_);
    const auto move = [&](const Array& from, const Array& to) {
      if (from.data != to.data) call_.launch(Add{.a = from, .out = to});
    };
    move(grads.v, v(grad));
    if (!table_.owner) {
      move(grads.q, places(grad).q);
      return move(grads.k, places(grad).k);
    }
    const int64_t slices =
        call_.gpu() != nullptr ? int64_t{3} * call_.gpu()->multiprocessors : qkv_.rows / 16 + 1;
    const Array partials = q_weight_.owner ? call_.empty(slices, 2 * size_, DType::f32) : Array{};
    call_.launch(RotateBackward{.rotation = rotation(),
                                .grad_q = grads.q,
                                .grad_k = grads.k,
                                .grad_qk = qk(grad),
                                .partials = partials});
    if (partials.owner) sum_rows(call_, partials, q_sink, k_sink);
  }

 private:
  Array qk(const Array& all) const { return all.columns(0, q_width() + k_width()); }
  Array v(const Array& all) const { return all.columns(q_width() + k_width(), k_width()); }
  Rotation rotation() const { return {qk(qkv_), q_weight_, k_weight_, table_, heads_, eps_}; }

  const Call& call_;
  Array qkv_;
  Array table_;
  Array q_weight_;
  Array k_weight_;
  int64_t heads_;
  int64_t key_heads_;
  int64_t size_;
  float eps_;
  bool is_rotated_ = false;
};

Tensor rotary_table(const Tensor& positions_in, const Tensor& frequencies_in, const Tensor& axis_in,
                    double scale) {
  const Call call("rotary_table", positions_in);
  call.require(positions_in.dim() == 2, "positions has ", positions_in.dim(),
               " dimensions, but must be [axes, tokens]");
  const auto positions = call.values<int32_t>(positions_in, "positions");
  const auto frequencies = call.values<float>(frequencies_in, "frequencies");
  const auto axis = call.values<int32_t>(axis_in, "axis", frequencies.size);
  const Array table = call.empty(positions_in.size(1), 2 * frequencies.size, DType::f32);
  call.launch(RotaryTable{positions.data, positions_in.size(0), frequencies.data, axis.data,
                          static_cast<float>(scale), table});
  return call.result(table);
}

Tensor rotate(const Tensor& qkv, const Tensor& table, const std::vector<OptionalTensor>& norms, int64_t heads,
              int64_t key_heads, double eps) {
  const Call call("rotate", qkv);
  return call.result(Heads(call, qkv, table, norms, heads, key_heads, eps).rotated());
}

Tensor attend_step(const Tensor& qkv, const Tensor& table, const std::vector<OptionalTensor>& norms,
                   const Tensor& state, const Tensor& cache, int64_t max_seqlen, int64_t heads,
                   int64_t key_heads, double eps, double scale) {
  const Call call("attend_step", qkv);
  return call.result(
      Heads(call, qkv, table, norms, heads, key_heads, eps).attend_cached({state, cache, max_seqlen}, scale));
}

// Returns the output, the log-sums, and the tensor to give attend_backward as qkv, if that is not the input.
std::tuple<Tensor, Tensor, Tensor> attend_forward(const Tensor& qkv, const OptionalTensor& table,
                                                  const std::vector<OptionalTensor>& norms,
                                                  const Tensor& cu_seqlens, int64_t max_seqlen,
                                                  int64_t query_heads, int64_t key_heads, double eps,
                                                  double scale, bool causal) {
  const Call call("attend", qkv);
  Heads heads(call, qkv, table, norms, query_heads, key_heads, eps);
  if (heads.can_replace_input()) heads.replace_input();
  const auto [out, lse] = run_attention(call, heads.inputs(cu_seqlens, max_seqlen, scale, causal));
  return {out, lse, call.result(heads.can_replace_input() ? heads.qkv() : Array{})};
}

Tensor attend_backward(const Tensor& grad_out_in, const Tensor& out_in, const Tensor& log_sums_in,
                       const Tensor& qkv, const OptionalTensor& table,
                       const std::vector<OptionalTensor>& norms, const Tensor& cu_seqlens, int64_t max_seqlen,
                       int64_t query_heads, int64_t key_heads, double eps, double scale, bool causal,
                       bool deterministic, const std::vector<Tensor>& tensors,
                       const std::vector<int64_t>& modes) {
  const Call call("attend_backward", grad_out_in);
  Heads heads(call, qkv, table, norms, query_heads, key_heads, eps);
  if (heads.can_replace_input()) heads.mark_rotated();
  const int64_t tokens = heads.qkv().rows;
  const DType dtype = heads.qkv().dtype;
  const Array out = call.cast(call.input(out_in, "out", tokens, heads.q_width()), dtype);
  const Array grad_out = call.cast(call.input(grad_out_in, "grad_out", tokens, heads.q_width()), dtype);
  const auto lse = call.values<float>(log_sums_in, "lse", query_heads * tokens);
  const AttentionInputs inputs = heads.inputs(cu_seqlens, max_seqlen, scale, causal);
  Sinks sinks(call, tensors, modes);
  const Array grad = call.empty(tokens, heads.qkv().cols, dtype);
  heads.backward(
      run_attention_backward(call, inputs, {out, lse, grad_out, deterministic}, heads.places(grad)), grad,
      sinks);
  return call.result(grad);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<rotary_table>(
      library, "rotary_table(Tensor positions, Tensor frequencies, Tensor axis, float scale) -> Tensor");
  define<rotate>(
      library,
      "rotate(Tensor qkv, Tensor table, Tensor?[] norms, int heads, int key_heads, float eps) -> Tensor");
  define<attend_step>(
      library,
      "attend_step(Tensor qkv, Tensor table, Tensor?[] norms, Tensor state, Tensor(a!) cache, "
      "int max_seqlen, int heads, int key_heads, float eps, float scale) -> Tensor");
  define<attend_forward>(library,
                         "attend_forward(Tensor qkv, Tensor? table, Tensor?[] norms, Tensor cu_seqlens, int "
                         "max_seqlen, int heads, int "
                         "key_heads, float eps, float scale, bool causal) -> (Tensor, Tensor, Tensor)");
  define<attend_backward>(
      library,
      "attend_backward(Tensor grad_out, Tensor out, Tensor lse, Tensor qkv, Tensor? "
      "table, Tensor?[] norms, Tensor cu_seqlens, int max_seqlen, int heads, int key_heads, "
      "float eps, float scale, bool causal, bool deterministic, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
