// Qwen3.5's attention block: QK-norm, partial RoPE, causal attention, and a sigmoid gate on the output.
// It takes the projected [q | k | v], in which each head of q is followed by its gates.
#include <utility>

#include "kernels/add/add.h"
#include "kernels/attention/attention.h"
#include "kernels/gate/gate.h"
#include "kernels/rotary/rotary.h"
#include "layers/attention/kernels.h"
#include "layers/mixers.h"

namespace tigon {
namespace {

// A validated view of the packed [q | k | v] and its gates, with the QK-norm weights and the RoPE table.
class GatedQkv {
 public:
  GatedQkv(const Call& call, const Tensor& qkv, const Tensor& table, const std::vector<Tensor>& norms,
           int64_t heads, int64_t kv_heads, double eps)
      : call_(call), qkv_(call.input(qkv, "qkv")), eps_(static_cast<float>(eps)) {
    require_valid_gqa(call, heads, kv_heads);
    head_dim_ = qkv_.cols / (2 * (heads + kv_heads));
    call.require(head_dim_ * 2 * (heads + kv_heads) == qkv_.cols && head_dim_ > 0 && head_dim_ % 8 == 0 &&
                     head_dim_ <= kMaxHeadDim,
                 "qkv is ", qkv_.cols, " wide, which is not 2 x ", heads, " + 2 x ", kv_heads,
                 " heads of a multiple of 8, up to ", kMaxHeadDim);
    q_width_ = heads * head_dim_;
    kv_width_ = kv_heads * head_dim_;
    table_ = call.input(table, "table", qkv_.rows);
    call.require(table_.dtype == DType::f32 && table_.cols % 2 == 0 && table_.cols <= head_dim_, "table is ",
                 table_.cols, " wide in ", name_of(table_.dtype), ", but must be [cos | sin] in float32, ",
                 "and no wider than a head");
    call.require(norms.size() == 2, "norms must be the weights for q and k");
    q_weight_ = call.input(norms[0], "q_norm", 1, head_dim_);
    k_weight_ = call.input(norms[1], "k_norm", 1, head_dim_);
  }

  Array empty_output() const { return call_.empty(qkv_.rows, q_width_, qkv_.dtype); }
  Array output(const Tensor& tensor, const char* name) const {
    return call_.cast(call_.input(tensor, name, qkv_.rows, q_width_), qkv_.dtype);
  }

  AttentionInputs inputs(const LayerBatch& batch, double scale) const {
    const auto [q, k] = rotated();
    return attention_inputs(call_, batch, q, k, v(qkv_), head_dim_, scale, /*causal=*/true);
  }

  Array decode_attention(const DecodeInputs& decode, double scale) const {
    const auto [q, k] = rotated();
    return apply_gate(run_cached_attention(call_, q, k, v(qkv_), head_dim_, scale, decode));
  }

  Array apply_gate(const Array& out) const {
    Array y = empty_output();
    call_.launch(GateForward{out, q(qkv_), head_dim_, y});
    return y;
  }

  Array backward(const AttentionInputs& inputs, AttentionBackwardInputs backward_inputs, Sinks& sinks) const {
    Array grad = call_.empty(qkv_.rows, qkv_.cols, qkv_.dtype);
    const Array grad_y = std::exchange(backward_inputs.grad_out, empty_output());
    call_.launch(
        GateBackward{backward_inputs.out, q(qkv_), head_dim_, grad_y, backward_inputs.grad_out, q(grad)});
    const auto grads =
        run_attention_backward(call_, inputs, backward_inputs, {empty_output(), k(grad), v(grad)});
    if (grads.v.data != v(grad).data) call_.launch(Add{.a = grads.v, .out = v(grad)});
    rotate_backward(call_, rotation(), grads, qk(grad), sinks);
    return grad;
  }

 private:
  Array q(const Array& all) const { return all.columns(0, 2 * q_width_); }
  Array k(const Array& all) const { return all.columns(2 * q_width_, kv_width_); }
  Array v(const Array& all) const { return all.columns(2 * q_width_ + kv_width_, kv_width_); }
  Array qk(const Array& all) const { return all.columns(0, 2 * q_width_ + kv_width_); }
  Rotation rotation() const {
    return {.qk = qk(qkv_),
            .q_weight = q_weight_,
            .k_weight = k_weight_,
            .table = table_,
            .q_heads = q_width_ / head_dim_,
            .head_dim = head_dim_,
            .eps = eps_,
            .q_head_stride = 2 * head_dim_,
            .weight_offset = 1.0F};
  }

  std::pair<Array, Array> rotated() const {
    const Array out = call_.empty(qkv_.rows, q_width_ + kv_width_, qkv_.dtype);
    call_.launch(RotateForward{rotation(), out});
    return {out.columns(0, q_width_), out.columns(q_width_, kv_width_)};
  }

  const Call& call_;
  Array qkv_;
  Array table_;
  Array q_weight_;
  Array k_weight_;
  int64_t head_dim_;
  int64_t q_width_;
  int64_t kv_width_;
  float eps_;
};

class GatedAttentionBlock : public Block {
 public:
  GatedAttentionBlock(const AttentionSpec& spec, Parameters& parameters)
      : spec_(spec), norms_(all_present(parameters.take(2))) {}

  Activations forward(LayerCall& layer, Activations in, Saved& saved) const override {
    const GatedQkv packed = read(layer, in.x.owner.value());
    const auto [out, lse] = attend_once(layer, [&] {
      AttentionInputs attention = inputs(layer, packed);
      if (layer.options.fills_cache) layer.results.cached = attention.k.tensor();
      return attention;
    });
    saved.push({in.x.owner, out, lse});
    return {packed.apply_gate(packed.output(out, "out")), in.residual};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const override {
    const auto [qkv, out_in, lse_in] = saved.pop<3>();
    const GatedQkv packed = read(layer, qkv.value());
    const Array out = packed.output(out_in.value(), "out");
    const auto lse = layer.call.values<float>(lse_in.value(), "lse", spec_.heads * out.rows);
    const Array grad_y = packed.output(grad.x.owner.value(), "grad_y");
    return {packed.backward(inputs(layer, packed), {out, lse, grad_y, layer.deterministic}, sinks),
            grad.residual};
  }

 private:
  GatedQkv read(const LayerCall& layer, const Tensor& qkv) const {
    layer.call.require(layer.batch.table && spec_.causal, "gated attention is causal, and needs a table");
    return {layer.call, qkv, layer.batch.table.value(), norms_, spec_.heads, spec_.kv_heads, spec_.eps};
  }

  AttentionInputs inputs(const LayerCall& layer, const GatedQkv& packed) const {
    return packed.inputs(layer.batch, spec_.scale);
  }

  AttentionSpec spec_;
  std::vector<Tensor> norms_;
};

}  // namespace

std::unique_ptr<Block> make_gated_attention(const AttentionSpec& spec, Parameters& parameters) {
  return std::make_unique<GatedAttentionBlock>(spec, parameters);
}

Array gated_attention_step(const Call& call, const AttentionSpec& spec, const Tensor& qkv,
                           const Tensor& table, const std::vector<Tensor>& norms,
                           const DecodeInputs& decode) {
  return GatedQkv(call, qkv, table, norms, spec.heads, spec.kv_heads, spec.eps)
      .decode_attention(decode, spec.scale);
}

}  // namespace tigon
