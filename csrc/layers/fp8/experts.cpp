// The FP8 version of the expert and combine operators of layers/moe/experts.cpp. The backward pass leaves the
// wgrad GEMMs to an operator of their own, which can sum several backward passes while it reads and writes a
// gradient once. MXFP8 gains nothing from that, and runs them at once.
#include <algorithm>

#include "kernels/fp8_swiglu/fp8_swiglu.h"
#include "layers/fp8/projection.h"

namespace tigon {
namespace {

using Parameters = std::vector<OptionalTensor>;
using Term = std::tuple<Tensor, Tensor, Tensor>;
using BackwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;
enum Saved { kPreActivation, kColumnwise, kAmaxes, kMaxDerivative, kSavedTensors };

// SwiGLU's input and output, which the backward pass needs.
struct SwigluTensors {
  Array pre_activation;
  Fp8Operand activated;
  Values<float> max_derivative;  // the `row_stats` of SwigluToFp8's forward pass
};

class Fp8Experts {
 public:
  Fp8Experts(const Call& call, const Tensor& x, const Tensor& weights, const std::vector<Tensor>& plan,
             const SegmentList& list, const Parameters& copies, const std::string& recipe)
      : call_(call),
        x_(call.input(x, "x")),
        routing_(call, plan, weights, x_.rows),
        expert_weights_(list.expert_weights(call, routing_.groups().count, x_.cols, x_.dtype)),
        gate_up_(call, recipe, {expert_weights_[0]}, routing_.groups(), x_.dtype, copy_of(copies, 0)),
        down_(call, recipe, {expert_weights_[1]}, routing_.groups(), x_.dtype, copy_of(copies, 1)) {}

  std::vector<Tensor> forward(const OptionalTensor& residual, bool trains_down, bool saves) {
    SwigluTensors swiglu =
        activate(gate_up_.forward(routed(x_, gate_up_, true, false)), true, saves && trains_down);
    if (!saves) swiglu = {.activated = swiglu.activated};
    const Array y = routing_.unpermute(down_.forward(swiglu.activated),
                                       call_.input(residual, "residual", x_.rows, x_.cols));
    std::vector results{call_.result(y), call_.result(swiglu.pre_activation)};
    swiglu.activated.append_saved(call_, results);
    results.push_back(call_.result(swiglu.max_derivative));
    return results;
  }

  BackwardResults backward(const Tensor& grad_y, const std::vector<Tensor>& saved, Sinks& sinks) {
    call_.require(saved.empty() || saved.size() == kSavedTensors,
                  "saved must be what fp8_experts_forward returned after y");
    gate_up_.take_sinks(sinks);
    down_.take_sinks(sinks);
    const bool needs_fp8_x = saved.empty() || gate_up_.trains_weights();
    Fp8Operand x = needs_fp8_x || gate_up_.has_adapters()
                       ? routed(x_, gate_up_, saved.empty(), gate_up_.trains_weights())
                       : Fp8Operand{};
    Term down_term;
    const auto [grad_pre, grad_weights] = down_backward(grad_y, x, saved, down_term);

    const Array rows = gate_up_.dgrad(grad_pre);
    gate_up_.adapter_and_bias_gradients(grad_pre, x);
    return std::tuple_cat(std::tuple(call_.result(routing_.unpermute(rows, {})), grad_weights),
                          wgrad_or_term(gate_up_, grad_pre, x), down_term);
  }

 private:
  const OptionalTensor& copy_of(const Parameters& copies, size_t index) const {
    call_.require(copies.size() == 2, "it takes an FP8 copy or None for each of the two expert weights");
    return copies[index];
  }

  int64_t slots() const { return routing_.slots(); }
  int64_t inner() const { return expert_weights_[1].weight.cols; }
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

  SwigluTensors load_or_recompute(const Fp8Operand& x, const std::vector<Tensor>& saved) {
    if (saved.empty()) {
      const Array pre_activation = gate_up_.forward(x);
      const bool trains = gate_up_.trains_weights() || down_.trains_weights();
      return trains ? activate(pre_activation, false, down_.trains_weights()) : SwigluTensors{pre_activation};
    }
    return {call_.cast(call_.input(saved[kPreActivation], "pre_activation", slots(), 2 * inner()), x_.dtype),
            down_.saved_input(saved[kColumnwise], saved[kAmaxes], slots()),
            call_.values<float>(saved[kMaxDerivative], "the saved derivative bounds",
                                down_.is_mx() ? 0 : slots())};
  }

  // Runs an MXFP8 wgrad GEMM, or returns the operands of another for fp8_expert_wgrad.
  Term wgrad_or_term(Fp8Projection& projection, const Fp8Operand& gradient, const Fp8Operand& input,
                     bool is_input_saved = false) const {
    if (projection.is_mx()) projection.wgrad(gradient, input);
    const Fp8Data none;
    const bool is_deferred = gradient.prescaled_amax.owner.has_value();
    return {call_.result(is_deferred ? gradient.columnwise : none), call_.result(gradient.prescaled_amax),
            call_.result(is_deferred && !is_input_saved ? input.columnwise : none)};
  }

  // Returns the gradients of the pre-activation and of the routing weights.
  std::pair<Fp8Operand, Tensor> down_backward(const Tensor& grad_y_in, const Fp8Operand& x,
                                              const std::vector<Tensor>& saved, Term& down_term) {
    const SwigluTensors swiglu = load_or_recompute(x, saved);
    const Fp8Operand grad_y = routed(call_.cast(call_.input(grad_y_in, "grad_y", x_.rows, x_.cols), x_.dtype),
                                     down_, true, down_.trains_weights(), &swiglu.activated);
    down_term = wgrad_or_term(down_, grad_y, swiglu.activated, !saved.empty());
    const Fp8Operand grad_activated =
        down_.is_mx() ? Fp8Operand::of(down_.dgrad(grad_y)) : down_.dgrad_with_amaxes(grad_y);

    const Array grad_scales = call_.empty(1, slots(), DType::f32);
    const Array recomputed_activation = down_.has_adapters() ? grad_activated.values : Array{};
    Fp8Operand grad_pre = swiglu_backward(swiglu, grad_activated, x, static_cast<float*>(grad_scales.data),
                                          recomputed_activation);
    down_.adapter_and_bias_gradients(grad_y, Fp8Operand::of(recomputed_activation));
    if (!gate_up_.has_adapters()) grad_pre.values = shape_only(2 * inner());
    return {grad_pre, routing_.weights_gradient(grad_scales)};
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
  Routing routing_;
  std::array<Segment, 2> expert_weights_;
  Fp8Projection gate_up_;
  Fp8Projection down_;
};

// Returns y, followed by the tensors for the backward pass, which are empty unless `saves` is set.
std::vector<Tensor> fp8_experts_forward(const Tensor& x, const OptionalTensor& residual,
                                        const Tensor& weights, const std::vector<Tensor>& plan,
                                        const Parameters& parameters, const std::vector<double>& lora,
                                        const Parameters& copies, const std::string& recipe, bool trains_down,
                                        bool saves) {
  const Call call("fp8_experts", x);
  return Fp8Experts(call, x, weights, plan, {parameters, lora}, copies, recipe)
      .forward(residual, trains_down, saves);
}

// If `saved` is empty, this recomputes the activations. It returns the gradients of x and of the routing
// weights, and then three tensors for each of the two expert weights, to be passed to fp8_expert_wgrad. Those
// three are empty unless the weight has a sink, and in MXFP8, where this operator writes the sink itself. The
// last tensor is also empty if it is among the saved ones, since a result may not alias an argument.
BackwardResults fp8_experts_backward(const Tensor& grad_y, const Tensor& x, const std::vector<Tensor>& saved,
                                     const Tensor& weights, const std::vector<Tensor>& plan,
                                     const Parameters& parameters, const std::vector<double>& lora,
                                     const Parameters& copies, const std::string& recipe,
                                     const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes) {
  const Call call("fp8_experts_backward", grad_y);
  Sinks sinks(call, tensors, modes);
  return Fp8Experts(call, x, weights, plan, {parameters, lora}, copies, recipe)
      .backward(grad_y, saved, sinks);
}

// `passes` has four tensors for each backward pass: the three that fp8_experts_backward returned for this
// weight, and the offsets of the pass's plan. `by_size` may come from any of the plans.
void fp8_expert_wgrad(const std::vector<Tensor>& passes, const Tensor& by_size_in, const Tensor& sink,
                      bool accumulate) {
  enum Field { kGradient, kAmax, kInput, kOffsets, kFields };
  const Call call("fp8_expert_wgrad", sink);
  call.require(sink.dim() == 3 && !passes.empty() && passes.size() % kFields == 0,
               "it takes the gradient of an expert weight, and four tensors for each backward pass");
  call.require(sink.size(1) % kFp8TileRows == 0 && sink.size(2) % kFp8TileRows == 0, "the gradient is ",
               sink.size(1), " x ", sink.size(2), ", but FP8 needs multiples of ", kFp8TileRows);
  const int64_t experts = sink.size(0);
  const auto by_size = call.values<int32_t>(by_size_in, "the plan's order", experts);
  std::vector<Fp8WgradTerm> terms;
  for (auto pass = passes.begin(); pass != passes.end(); pass += kFields) {
    call.require(std::all_of(pass, pass + kFields, [](const Tensor& each) { return each.is_contiguous(); }) &&
                     pass[kGradient].dim() == 3,
                 "a pass must be what fp8_experts_backward returned");
    const int64_t rows = pass[kGradient].size(0) * kFp8TileRows;
    terms.push_back({call.values<uint8_t>(pass[kGradient], "a gradient", rows * sink.size(1)).data,
                     call.values<float>(pass[kAmax], "an amax", 1).data,
                     call.values<uint8_t>(pass[kInput], "an input", rows * sink.size(2)).data,
                     call.values<int32_t>(pass[kOffsets], "the plan's offsets", experts + 1).data, rows});
  }
  sum_fp8_wgrads(call, terms, sink.size(1), 0, {nullptr, experts, by_size.data},
                 {call.output(sink, "the sink"), accumulate});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<fp8_experts_forward>(
      library,
      "fp8_experts_forward(Tensor x, Tensor? residual, Tensor weights, Tensor[] plan, Tensor?[] parameters, "
      "float[] lora, Tensor?[] copies, str recipe, bool trains_down, bool saves) -> Tensor[]");
  define<fp8_experts_backward>(
      library,
      "fp8_experts_backward(Tensor grad_y, Tensor x, Tensor[] saved, Tensor weights, Tensor[] plan, "
      "Tensor?[] parameters, float[] lora, Tensor?[] copies, str recipe, Tensor(a!)[] sinks, int[] modes) -> "
      "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  define<fp8_expert_wgrad>(
      library, "fp8_expert_wgrad(Tensor[] passes, Tensor by_size, Tensor(a!) sink, bool accumulate) -> ()");
}

}  // namespace tigon
