// The attention block: QK-norm, RoPE and attention on the projected [q | k | v].
// It saves one [q | k | v] and its output for the backward pass. With no QK-norm, that one is already
// rotated. A QK-norm's backward pass needs its input, which rounding has erased from the rotated heads
// wherever a weight is small. So the norm and RoPE are then recomputed, unless there is spare memory to save
// their result too.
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
  PackedQkv(const Call& call, Array qkv, const OptionalTensor& table,
            const std::vector<OptionalTensor>& norms, const AttentionSpec& spec)
      : call_(call),
        qkv_(std::move(qkv)),
        heads_(spec.heads),
        kv_heads_(spec.kv_heads),
        eps_(static_cast<float>(spec.eps)) {
    require_valid_gqa(call, heads_, kv_heads_);
    head_dim_ = qkv_.cols / (heads_ + 2 * kv_heads_);
    call.require(head_dim_ * (heads_ + 2 * kv_heads_) == qkv_.cols && head_dim_ <= kMaxHeadDim, "qkv is ",
                 qkv_.cols, " wide, which is not ", heads_, " + 2 x ", kv_heads_, " heads of at most ",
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
  Array output(const Tensor& tensor, const char* name) const {
    return call_.cast(call_.input(tensor, name, qkv_.rows, q_width()), qkv_.dtype);
  }

  bool has_rope() const { return table_.owner.has_value(); }
  bool has_norm() const { return q_weight_.owner.has_value(); }
  Array qk() const { return qk(qkv_); }
  Array empty_qk() const { return call_.empty(qkv_.rows, q_width() + kv_width(), qkv_.dtype); }

  // Writes [q | k] after the QK-norm and RoPE to `out`, and returns it.
  Array rotate_to(const Array& out) const {
    call_.launch(RotateForward{rotation(), out});
    return out;
  }

  // Returns the same pass as an epilogue. If `out` is absent, it works in place.
  Epilogue rotation_epilogue(const Array& out) const {
    return {.pass = {.rotate = {rotation(), out}}, .inputs = {table_, q_weight_, k_weight_}, .rotated = out};
  }

  // Replaces the input by a copy in which q and k are rotated.
  void rotate_a_copy() {
    const Array all = call_.empty(qkv_.rows, qkv_.cols, qkv_.dtype);
    rotate_to(qk(all));
    call_.launch(Add{.a = v(qkv_), .out = v(all)});
    qkv_ = all;
  }

  AttentionInputs inputs(const LayerBatch& batch, const AttentionSpec& spec, const Array& rotated) const {
    return attention_inputs(call_, batch, q(rotated), k(rotated), v(qkv_), head_dim_, spec.scale,
                            spec.causal);
  }

  Array decode_attention(const DecodeInputs& decode, double scale) const {
    const Array rotated = rotate_to(empty_qk());
    return run_cached_attention(call_, q(rotated), k(rotated), v(qkv_), head_dim_, scale, decode);
  }

  // Returns the gradient of [q | k | v].
  Array backward(const AttentionInputs& inputs, const AttentionBackwardInputs& backward, Sinks& sinks) const {
    Array grad = call_.empty(qkv_.rows, qkv_.cols, qkv_.dtype);
    const auto grads = run_attention_backward(call_, inputs, backward, {q(grad), k(grad), v(grad)});
    const auto copy = [&](const Array& from, const Array& to) {
      if (from.data != to.data) call_.launch(Add{.a = from, .out = to});
    };
    if (has_rope()) {
      rotate_backward(call_, rotation(), grads, qk(grad), sinks);
    } else {
      copy(grads.q, q(grad));
      copy(grads.k, k(grad));
    }
    copy(grads.v, v(grad));
    return grad;
  }

 private:
  Array q(const Array& all) const { return all.columns(0, q_width()); }
  Array k(const Array& all) const { return all.columns(q_width(), kv_width()); }
  Array v(const Array& all) const { return all.columns(q_width() + kv_width(), kv_width()); }
  Array qk(const Array& all) const { return all.columns(0, q_width() + kv_width()); }
  Rotation rotation() const { return {qk(), q_weight_, k_weight_, table_, heads_, head_dim_, eps_}; }

  const Call& call_;
  Array qkv_;
  Array table_;
  Array q_weight_;
  Array k_weight_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_dim_;
  float eps_;
};

class AttentionBlock : public Block {
 public:
  AttentionBlock(const AttentionSpec& spec, Parameters& parameters)
      : spec_(spec),
        norms_(parameters.take(2)),
        trains_norms_(parameters.trains_since(parameters.position() - 2)) {}

  std::optional<Epilogue> forward_epilogue(const LayerCall& layer, const Array& shape,
                                           const Saved& saved) const override {
    const PackedQkv packed = read(layer, shape);
    const bool keeps_input = packed.has_norm() && (saved.is_wanted() || trains_norms_);
    if (!packed.has_rope() || (keeps_input && layer.results.attention)) return std::nullopt;
    return packed.rotation_epilogue(keeps_input ? packed.empty_qk() : Array{});
  }

  Activations forward(LayerCall& layer, Activations in, Saved& saved) const override {
    PackedQkv packed = read(layer, layer.call.input(std::exchange(in.x, {}).owner.value(), "qkv"));
    const Array rotated = rotate(layer, packed, in.epilogue, saved.is_wanted());
    const auto [out, lse] = attend_once(layer, [&] { return packed.inputs(layer.batch, spec_, rotated); });
    const bool saves_both = packed.has_norm() && layer.options.saves_states;
    saved.push({saves_both ? rotated.owner : std::nullopt, packed.qkv().owner, out, lse});
    return {layer.call.input(out, "out", packed.qkv().rows, packed.q_width()), in.residual};
  }

  std::optional<Epilogue> backward_epilogue(const LayerCall& layer, const Saved& saved) const override {
    const auto [qkv, out, lse] = saved.peek<3>();
    const PackedQkv packed = read(layer, layer.call.input(qkv.value(), "qkv"));
    return preprocess_epilogue(layer.call, packed.inputs(layer.batch, spec_, packed.qk()),
                               packed.output(out.value(), "out"), layer.deterministic);
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const override {
    const Call& call = layer.call;
    const auto [saved_rotated, qkv, out, lse] = saved.pop<4>();
    const PackedQkv packed = read(layer, call.input(qkv.value(), "qkv"));
    const int64_t tokens = packed.qkv().rows;
    const AttentionBackwardInputs backward{
        .out = packed.output(out.value(), "out"),
        .lse = call.values<float>(lse.value(), "lse", spec_.heads * tokens),
        .grad_out = packed.output(grad.x.owner.value(), "grad_out"),
        .deterministic = layer.deterministic,
        .preprocessed = std::move(grad.epilogue)};
    Array rotated = call.input(saved_rotated, "the rotated q and k", tokens, packed.qk().cols);
    if (!rotated.owner) rotated = packed.has_norm() ? packed.rotate_to(packed.empty_qk()) : packed.qk();
    return {packed.backward(packed.inputs(layer.batch, spec_, rotated), backward, sinks), grad.residual};
  }

 private:
  PackedQkv read(const LayerCall& layer, const Array& qkv) const {
    return {layer.call, qkv, layer.batch.table, norms_, spec_};
  }

  // Returns [q | k] after the QK-norm and RoPE, unless nothing will read them. With no norm, they are left in
  // `packed` too.
  static Array rotate(const LayerCall& layer, PackedQkv& packed, const std::optional<Epilogue>& epilogue,
                      bool saves) {
    if (epilogue) return epilogue->rotated.owner ? epilogue->rotated : packed.qk();
    if (!packed.has_rope()) return packed.qk();
    if (packed.has_norm() && layer.results.attention) return {};
    if (layer.owns_x && !(packed.has_norm() && saves)) return packed.rotate_to(packed.qk());
    if (packed.has_norm() || !saves) return packed.rotate_to(packed.empty_qk());
    packed.rotate_a_copy();
    return packed.qk();
  }

  AttentionSpec spec_;
  std::vector<OptionalTensor> norms_;
  bool trains_norms_;
};

}  // namespace

std::unique_ptr<Block> make_attention(const AttentionSpec& spec, Parameters& parameters) {
  return std::make_unique<AttentionBlock>(spec, parameters);
}

Array attention_step(const Call& call, const AttentionSpec& spec, const Tensor& qkv, const Tensor& table,
                     const std::vector<OptionalTensor>& norms, const DecodeInputs& decode) {
  return PackedQkv(call, call.input(qkv, "qkv"), table, norms, spec).decode_attention(decode, spec.scale);
}

Array rotated_qk(const Call& call, const AttentionSpec& spec, const Tensor& qkv, const Tensor& table,
                 const std::vector<OptionalTensor>& norms) {
  const PackedQkv packed(call, call.input(qkv, "qkv"), table, norms, spec);
  return packed.rotate_to(packed.empty_qk());
}

}  // namespace tigon
