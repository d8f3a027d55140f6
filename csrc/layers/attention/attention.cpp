// The attention operator: QK-norm, RoPE and attention on the projected [q | k | v].
// It saves one [q | k | v] and its output for the backward pass. With a QK-norm, the backward pass recomputes
// the norm and RoPE.
#include "kernels/attention/attention.h"

#include "kernels/add/add.h"
#include "kernels/rotary/rotary.h"
#include "layers/attention/decoding.h"
#include "layers/attention/kernels.h"
#include "layers/sinks.h"

namespace tigon {
namespace {

// A validated view of the packed [q | k | v], with its QK-norm weights and RoPE table.
class PackedQkv {
 public:
  PackedQkv(const Call& call, const Tensor& qkv, const OptionalTensor& table,
            const std::vector<OptionalTensor>& norms, int64_t heads, int64_t kv_heads, double eps)
      : call_(call),
        qkv_(call.input(qkv, "qkv")),
        heads_(heads),
        kv_heads_(kv_heads),
        eps_(static_cast<float>(eps)) {
    require_valid_gqa(call, heads, kv_heads);
    head_dim_ = qkv_.cols / (heads + 2 * kv_heads);
    call.require(head_dim_ * (heads + 2 * kv_heads) == qkv_.cols && head_dim_ <= kMaxHeadDim, "qkv is ",
                 qkv_.cols, " wide, which is not ", heads, " + 2 x ", kv_heads, " heads of at most ",
                 kMaxHeadDim);
    call.require(norms.size() == 2 && norms[0].has_value() == norms[1].has_value(),
                 "norms must be both weights or two Nones");
    call.require(table || !norms[0], "QK-norm is fused with RoPE, so it needs a table");
    call.require(!table || head_dim_ % 8 == 0, "the head dimension is ", head_dim_,
                 ", but RoPE needs a multiple of 8");
    table_ = call.input(table, "table", qkv_.rows, head_dim_);
    call.require(table_.dtype == DType::f32, "table is ", name_of(table_.dtype),
                 ", but angles must stay in float32");
    q_weight_ = call.input(norms[0], "q_norm", 1, head_dim_);
    k_weight_ = call.input(norms[1], "k_norm", 1, head_dim_);
  }

  const Array& qkv() const { return qkv_; }
  int64_t q_width() const { return heads_ * head_dim_; }
  int64_t kv_width() const { return kv_heads_ * head_dim_; }

  // Without a QK-norm the backward pass needs only the rotated q and k, so those can be saved instead of the
  // input.
  bool saves_rotated() const { return table_.owner && !q_weight_.owner; }
  void mark_rotated() { is_rotated_ = true; }
  void rotate_input() {
    const Array all = call_.empty(qkv_.rows, qkv_.cols, qkv_.dtype);
    call_.launch(RotateForward{rotation(), qk(all)});
    call_.launch(Add{.a = v(qkv_), .out = v(all)});
    qkv_ = all;
    mark_rotated();
  }

  // Returns [q | k] after the QK-norm and RoPE.
  Array rotated() const {
    if (!table_.owner || is_rotated_) return qk(qkv_);
    Array out = call_.empty(qkv_.rows, q_width() + kv_width(), qkv_.dtype);
    call_.launch(RotateForward{rotation(), out});
    return out;
  }

  AttentionInputs inputs(const Tensor& cu_seqlens_in, int64_t max_seqlen, double scale, bool causal) const {
    const auto cu_seqlens = checked_cu_seqlens(call_, cu_seqlens_in, qkv_.rows);
    const Array rotated_qk = rotated();
    return {rotated_qk.columns(0, q_width()),
            rotated_qk.columns(q_width(), kv_width()),
            v(qkv_),
            cu_seqlens,
            max_seqlen,
            head_dim_,
            scale,
            causal};
  }

  Array decode_attention(const DecodeInputs& decode, double scale) const {
    const Array rotated_qk = rotated();
    return run_cached_attention(call_, rotated_qk.columns(0, q_width()),
                                rotated_qk.columns(q_width(), kv_width()), v(qkv_), head_dim_, scale, decode);
  }

  // Returns the parts of `grad` that the attention kernels can write directly, which avoids a copy.
  AttentionGradients destinations(const Array& grad) const {
    return {grad.columns(0, q_width()), grad.columns(q_width(), kv_width()), v(grad)};
  }

  void backward(const AttentionGradients& grads, const Array& grad, Sinks& sinks) const {
    const Sink q_sink = sinks.take(q_weight_);
    const Sink k_sink = sinks.take(k_weight_);
    const auto copy = [&](const Array& from, const Array& to) {
      if (from.data != to.data) call_.launch(Add{.a = from, .out = to});
    };
    copy(grads.v, v(grad));
    if (!table_.owner) {
      copy(grads.q, destinations(grad).q);
      return copy(grads.k, destinations(grad).k);
    }
    const int64_t slices =
        call_.gpu() != nullptr ? int64_t{3} * call_.gpu()->multiprocessors : qkv_.rows / 16 + 1;
    const Array partials = q_weight_.owner ? call_.empty(slices, 2 * head_dim_, DType::f32) : Array{};
    call_.launch(RotateBackward{.rotation = rotation(),
                                .grad_q = grads.q,
                                .grad_k = grads.k,
                                .grad_qk = qk(grad),
                                .partials = partials});
    if (partials.owner) sum_rows(call_, partials, q_sink, k_sink);
  }

 private:
  Array qk(const Array& all) const { return all.columns(0, q_width() + kv_width()); }
  Array v(const Array& all) const { return all.columns(q_width() + kv_width(), kv_width()); }
  Rotation rotation() const { return {qk(qkv_), q_weight_, k_weight_, table_, heads_, eps_}; }

  const Call& call_;
  Array qkv_;
  Array table_;
  Array q_weight_;
  Array k_weight_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_dim_;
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
              int64_t kv_heads, double eps) {
  const Call call("rotate", qkv);
  return call.result(PackedQkv(call, qkv, table, norms, heads, kv_heads, eps).rotated());
}

Tensor attention_step(const Tensor& qkv, const Tensor& table, const std::vector<OptionalTensor>& norms,
                      const Tensor& state, const Tensor& cache, int64_t max_seqlen, int64_t heads,
                      int64_t kv_heads, double eps, double scale) {
  const Call call("attention_step", qkv);
  return call.result(PackedQkv(call, qkv, table, norms, heads, kv_heads, eps)
                         .decode_attention({state, cache, max_seqlen}, scale));
}

// Returns the output, the lse, and the tensor that attention_backward takes as qkv if that is not the input.
std::tuple<Tensor, Tensor, Tensor> attention_forward(const Tensor& qkv, const OptionalTensor& table,
                                                     const std::vector<OptionalTensor>& norms,
                                                     const Tensor& cu_seqlens, int64_t max_seqlen,
                                                     int64_t q_heads, int64_t kv_heads, double eps,
                                                     double scale, bool causal) {
  const Call call("attention", qkv);
  PackedQkv packed(call, qkv, table, norms, q_heads, kv_heads, eps);
  if (packed.saves_rotated()) packed.rotate_input();
  const auto [out, lse] = run_attention(call, packed.inputs(cu_seqlens, max_seqlen, scale, causal));
  return {out, lse, call.result(packed.saves_rotated() ? packed.qkv() : Array{})};
}

Tensor attention_backward(const Tensor& grad_out_in, const Tensor& out_in, const Tensor& lse_in,
                          const Tensor& qkv, const OptionalTensor& table,
                          const std::vector<OptionalTensor>& norms, const Tensor& cu_seqlens,
                          int64_t max_seqlen, int64_t q_heads, int64_t kv_heads, double eps, double scale,
                          bool causal, bool deterministic, const std::vector<Tensor>& tensors,
                          const std::vector<int64_t>& modes) {
  const Call call("attention_backward", grad_out_in);
  PackedQkv packed(call, qkv, table, norms, q_heads, kv_heads, eps);
  if (packed.saves_rotated()) packed.mark_rotated();
  const int64_t tokens = packed.qkv().rows;
  const DType dtype = packed.qkv().dtype;
  const Array out = call.cast(call.input(out_in, "out", tokens, packed.q_width()), dtype);
  const Array grad_out = call.cast(call.input(grad_out_in, "grad_out", tokens, packed.q_width()), dtype);
  const auto lse = call.values<float>(lse_in, "lse", q_heads * tokens);
  const AttentionInputs inputs = packed.inputs(cu_seqlens, max_seqlen, scale, causal);
  Sinks sinks(call, tensors, modes);
  const Array grad = call.empty(tokens, packed.qkv().cols, dtype);
  packed.backward(
      run_attention_backward(call, inputs, {out, lse, grad_out, deterministic}, packed.destinations(grad)),
      grad, sinks);
  return call.result(grad);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<rotary_table>(
      library, "rotary_table(Tensor positions, Tensor frequencies, Tensor axis, float scale) -> Tensor");
  define<rotate>(
      library,
      "rotate(Tensor qkv, Tensor table, Tensor?[] norms, int heads, int kv_heads, float eps) -> Tensor");
  define<attention_step>(
      library,
      "attention_step(Tensor qkv, Tensor table, Tensor?[] norms, Tensor state, Tensor(a!) cache, "
      "int max_seqlen, int heads, int kv_heads, float eps, float scale) -> Tensor");
  define<attention_forward>(
      library,
      "attention_forward(Tensor qkv, Tensor? table, Tensor?[] norms, Tensor cu_seqlens, "
      "int max_seqlen, int heads, int kv_heads, "
      "float eps, float scale, bool causal) -> (Tensor, Tensor, Tensor)");
  define<attention_backward>(
      library,
      "attention_backward(Tensor grad_out, Tensor out, Tensor lse, Tensor qkv, Tensor? table, "
      "Tensor?[] norms, Tensor cu_seqlens, int max_seqlen, int heads, int kv_heads, "
      "float eps, float scale, bool causal, bool deterministic, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
