// The attention block: QK-norm, RoPE and attention on the projected [q | k | v].
// It saves one [q | k | v] and its output for the backward pass. With a QK-norm, the backward pass recomputes
// the norm and RoPE.
#include "kernels/attention/attention.h"

#include "kernels/add/add.h"
#include "kernels/rotary/rotary.h"
#include "layers/attention/kernels.h"
#include "layers/mixers.h"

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
  void rotate_input(bool in_place) {
    const Array all = in_place ? qkv_ : call_.empty(qkv_.rows, qkv_.cols, qkv_.dtype);
    call_.launch(RotateForward{rotation(), qk(all)});
    if (!in_place) call_.launch(Add{.a = v(qkv_), .out = v(all)});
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

class AttentionBlock : public Block {
 public:
  AttentionBlock(const AttentionSpec& spec, Parameters& parameters)
      : spec_(spec), norms_(parameters.take(2)) {}

  Activations forward(LayerCall& layer, Activations in, Saved& saved) const override {
    PackedQkv packed = read(layer, std::exchange(in.x, {}).owner.value());
    if (packed.saves_rotated()) packed.rotate_input(layer.owns_x);
    const auto [out, lse] = attend_once(layer, [&] { return inputs(layer, packed); });
    saved.push({packed.qkv().owner, out, lse});
    return {layer.call.input(out, "out", packed.qkv().rows, packed.q_width()), in.residual};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const override {
    const Call& call = layer.call;
    const auto [qkv, out_in, lse_in] = saved.pop<3>();
    PackedQkv packed = read(layer, qkv.value());
    if (packed.saves_rotated()) packed.mark_rotated();
    const int64_t tokens = packed.qkv().rows;
    const DType dtype = packed.qkv().dtype;
    const Array out = call.cast(call.input(out_in.value(), "out", tokens, packed.q_width()), dtype);
    const Array grad_out = call.cast(call.input(grad.x.owner, "grad_out", tokens, packed.q_width()), dtype);
    const auto lse = call.values<float>(lse_in.value(), "lse", spec_.heads * tokens);
    const AttentionInputs attention = inputs(layer, packed);
    const Array grad_qkv = call.empty(tokens, packed.qkv().cols, dtype);
    packed.backward(run_attention_backward(call, attention, {out, lse, grad_out, layer.deterministic},
                                           packed.destinations(grad_qkv)),
                    grad_qkv, sinks);
    return {grad_qkv, grad.residual};
  }

 private:
  PackedQkv read(const LayerCall& layer, const Tensor& qkv) const {
    return {layer.call, qkv, layer.batch.table, norms_, spec_.heads, spec_.kv_heads, spec_.eps};
  }

  AttentionInputs inputs(const LayerCall& layer, const PackedQkv& packed) const {
    return packed.inputs(layer.batch.cu_seqlens.value(), layer.batch.max_seqlen, spec_.scale, spec_.causal);
  }

  AttentionSpec spec_;
  std::vector<OptionalTensor> norms_;
};

}  // namespace

std::unique_ptr<Block> make_attention(const AttentionSpec& spec, Parameters& parameters) {
  return std::make_unique<AttentionBlock>(spec, parameters);
}

Array attention_step(const Call& call, const AttentionSpec& spec, const Tensor& qkv, const Tensor& table,
                     const std::vector<OptionalTensor>& norms, const DecodeInputs& decode) {
  return PackedQkv(call, qkv, table, norms, spec.heads, spec.kv_heads, spec.eps)
      .decode_attention(decode, spec.scale);
}

Array rotated_qk(const Call& call, const AttentionSpec& spec, const Tensor& qkv, const Tensor& table,
                 const std::vector<OptionalTensor>& norms) {
  return PackedQkv(call, qkv, table, norms, spec.heads, spec.kv_heads, spec.eps).rotated();
}

}  // namespace tigon
