// The experts' GEMMs in FP8. With per-token scales, SwiGLU casts its own results in both directions.
#include "kernels/fp8_swiglu/fp8_swiglu.h"
#include "layers/fp8/projection.h"
#include "layers/moe/expert_mlp.h"

namespace tigon {
namespace {

// SwiGLU's input and output, which the backward pass needs.
struct SwigluTensors {
  Array pre_activation;
  Fp8Operand activated;
  Values<float> max_derivative;  // the `row_stats` of SwigluToFp8's forward pass
};

class Fp8Mlp final : public ExpertMlp {
 public:
  Fp8Mlp(const Call& call, const Array& x, const Routing& routing, const std::array<Segment, 2>& segments,
         const std::string& recipe, std::span<const OptionalTensor> copies)
      : call_(call),
        x_(x),
        routing_(routing),
        gate_up_(call, recipe, {segments[0]}, routing.groups(), x.dtype, copies[0]),
        down_(call, recipe, {segments[1]}, routing.groups(), x.dtype, copies[1]) {}

  Forward forward(bool saves, bool trains_down) override {
    SwigluTensors swiglu =
        activate(gate_up_.forward(routed(x_, gate_up_, true, false)), true, saves && trains_down);
    if (!saves) swiglu = {.activated = swiglu.activated};
    const OptionalTensor& columnwise = swiglu.activated.columnwise.owner;
    return {down_.forward(swiglu.activated),
            {swiglu.pre_activation.owner, columnwise,
             columnwise ? swiglu.activated.amaxes.owner : std::nullopt, swiglu.max_derivative.owner}};
  }

  Backward backward(const Array& grad_y, const Saved& saved, Sinks& sinks, bool defers_wgrad) override {
    gate_up_.take_sinks(sinks);
    down_.take_sinks(sinks);
    // torch's grouped GEMM takes one pass at a time, so MXFP8 has nothing to gain from deferring.
    defers_wgrad_ = defers_wgrad && !down_.is_mx();
    const bool recomputes = !saved[kPreActivation];
    const Fp8Operand x = recomputes || gate_up_.trains_weights() || gate_up_.has_adapters()
                             ? routed(x_, gate_up_, recomputes, gate_up_.trains_weights())
                             : Fp8Operand{};
    Backward result{.grad_scales = call_.empty(1, slots(), DType::f32)};
    const Fp8Operand grad_pre = down_backward(grad_y, x, saved, result);
    result.deferred[0] = run_or_defer_wgrad(gate_up_, grad_pre, x);
    result.grad_rows = gate_up_.dgrad(grad_pre);
    gate_up_.adapter_and_bias_gradients(grad_pre, x);
    return result;
  }

 private:
  int64_t slots() const { return routing_.slots(); }
  int64_t inner() const { return down_.in_features(); }
  Array shape_only(int64_t cols) const { return {{nullptr, x_.dtype, slots(), cols}}; }

  // Returns the tokens in the experts' slots, cast as `Fp8Projection::cast` does.
  Fp8Operand routed(const Array& tokens, Fp8Projection& projection, bool needs_rowwise, bool needs_columnwise,
                    const Fp8Operand* input = nullptr) const {
    // With per-token scales, a token's rowwise data serves all its slots, and is the source of the
    // columnwise.
    const bool casts_tokens = !projection.is_mx() && (needs_rowwise || needs_columnwise);
    Fp8Operand operand = Fp8Operand::routed(call_, routing_, tokens,
                                            tokens.rows > 0 && projection.can_gather_rows(), casts_tokens);
    projection.cast(operand, needs_rowwise, needs_columnwise, input);
    return operand;
  }

  // Returns an operand for SwigluToFp8 to fill.
  Fp8Operand allocate_swiglu_result(int64_t cols, bool needs_values) const {
    const bool has_values = needs_values || !tile_fits_in_shared_memory(call_.gpu(), cols);
    Fp8Operand result = Fp8Operand::of(has_values ? call_.empty(slots(), cols, x_.dtype) : shape_only(cols),
                                       routing_.groups());
    result.amaxes = call_.empty<float>({slots()});
    return result;
  }

  SwigluTensors activate(const Array& pre_activation, bool needs_rowwise, bool needs_columnwise) {
    if (down_.is_mx()) {
      Fp8Operand activated = Fp8Operand::of(call_.empty(slots(), inner(), x_.dtype));
      call_.launch(
          ActivationForward{Activation::swiglu, pre_activation, activated.values, routing_.scales()});
      down_.cast(activated, needs_rowwise, needs_columnwise);
      if (!needs_rowwise || !down_.has_adapters()) activated.values = shape_only(inner());
      return {pre_activation, activated};
    }
    const bool needs_values = needs_rowwise && down_.has_adapters();
    SwigluTensors swiglu{pre_activation, allocate_swiglu_result(inner(), needs_values),
                         call_.empty<float>({slots()})};
    call_.launch(SwigluToFp8{.x = pre_activation,
                             .scales = routing_.scales(),
                             .result = swiglu.activated.allocate(call_, needs_rowwise, needs_columnwise),
                             .amaxes = swiglu.activated.amaxes.data,
                             .row_stats = swiglu.max_derivative.data});
    if (!needs_values) swiglu.activated.values = shape_only(inner());
    return swiglu;
  }

  SwigluTensors load_or_recompute(const Fp8Operand& x, const Saved& saved) {
    if (!saved[kPreActivation]) {
      const Array pre_activation = gate_up_.forward(x);
      const bool trains = gate_up_.trains_weights() || down_.trains_weights();
      return trains ? activate(pre_activation, false, down_.trains_weights()) : SwigluTensors{pre_activation};
    }
    call_.require(down_.is_mx() || saved[kMaxDerivative], "the derivative bounds were not saved");
    const auto or_nothing = [&](SavedTensor name) { return saved[name] ? *saved[name] : call_.nothing(); };
    return {call_.cast(call_.input(saved[kPreActivation], "pre_activation", slots(), 2 * inner()), x_.dtype),
            down_.saved_input(or_nothing(kFp8Activation), or_nothing(kActivationAmaxes), slots()),
            call_.values<float>(saved[kMaxDerivative], "the saved derivative bounds",
                                down_.is_mx() ? 0 : slots())};
  }

  WgradOperands run_or_defer_wgrad(Fp8Projection& projection, const Fp8Operand& gradient,
                                   const Fp8Operand& input) const {
    if (defers_wgrad_ && projection.trains_weights())
      return {gradient.columnwise.owner, gradient.prescaled_amax.owner, input.columnwise.owner};
    projection.wgrad(gradient, input);
    return {};
  }

  // Returns the pre-activation's gradient, and fills in the parts of `result` that concern down.
  Fp8Operand down_backward(const Array& grad_tokens, const Fp8Operand& x, const Saved& saved,
                           Backward& result) {
    const SwigluTensors swiglu = load_or_recompute(x, saved);
    const Fp8Operand grad_y = routed(grad_tokens, down_, true, down_.trains_weights(), &swiglu.activated);
    result.deferred[1] = run_or_defer_wgrad(down_, grad_y, swiglu.activated);
    if (saved[kPreActivation]) result.deferred[1].input.reset();
    const Fp8Operand grad_activated =
        down_.is_mx() ? Fp8Operand::of(down_.dgrad(grad_y)) : down_.dgrad_with_amaxes(grad_y);

    const Array recomputed_activation = down_.has_adapters() ? grad_activated.values : Array{};
    Fp8Operand grad_pre = swiglu_backward(
        swiglu, grad_activated, x, static_cast<float*>(result.grad_scales.data), recomputed_activation);
    down_.adapter_and_bias_gradients(grad_y, Fp8Operand::of(recomputed_activation));
    if (!gate_up_.has_adapters()) grad_pre.values = shape_only(2 * inner());
    return grad_pre;
  }

  // Returns the pre-activation's gradient, cast for the GEMMs whose input was x.
  Fp8Operand swiglu_backward(const SwigluTensors& swiglu, const Fp8Operand& grad_activated,
                             const Fp8Operand& x, float* grad_scales, const Array& recomputed_activation) {
    if (gate_up_.is_mx()) {
      Fp8Operand grad_pre = Fp8Operand::of(call_.empty(slots(), 2 * inner(), x_.dtype));
      call_.launch(ActivationBackward{Activation::swiglu, swiglu.pre_activation, grad_activated.values,
                                      grad_pre.values, recomputed_activation, routing_.scales(),
                                      grad_scales});
      gate_up_.cast(grad_pre, true, gate_up_.trains_weights());
      return grad_pre;
    }
    Fp8Operand grad_pre = allocate_swiglu_result(2 * inner(), gate_up_.has_adapters());
    CastToFp8 cast = grad_pre.allocate(call_, true, gate_up_.trains_weights());
    // The columnwise data's scale must be known before its values are, so it comes from an upper bound. E5M2
    // has enough range to spare for that.
    if (gate_up_.trains_weights())
      grad_pre.prepare_prescaling(call_, cast, x, grad_activated.amaxes.data, swiglu.max_derivative.data);
    call_.launch(SwigluToFp8{swiglu.pre_activation, routing_.scales(), grad_activated.values, cast,
                             grad_pre.amaxes.data, grad_scales, recomputed_activation});
    return grad_pre;
  }

  const Call& call_;
  Array x_;
  const Routing& routing_;
  Fp8Projection gate_up_;
  Fp8Projection down_;
  bool defers_wgrad_ = false;
};

}  // namespace

std::unique_ptr<ExpertMlp> ExpertMlp::in_fp8(const Call& call, const Array& x, const Routing& routing,
                                             const std::array<Segment, 2>& segments,
                                             const std::string& recipe,
                                             std::span<const OptionalTensor> copies) {
  call.require(copies.size() == 2, "it takes an FP8 copy or None for each of the two expert weights");
  return std::make_unique<Fp8Mlp>(call, x, routing, segments, recipe, copies);
}

}  // namespace tigon
