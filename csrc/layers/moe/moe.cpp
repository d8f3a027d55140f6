#include "layers/moe/moe.h"

#include "kernels/add/add.h"
#include "layers/linear/linear.h"
#include "layers/moe/experts.h"
#include "layers/moe/router.h"
#include "layers/norm.h"

namespace tigon {
namespace {

template <class... Arguments>
Tensor call_torch(const char* name, const Arguments&... arguments) {
  std::array<StableIValue, sizeof...(Arguments)> stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

// The MLP that every token passes through. Its gate scales the activation, whose rows are narrower than the
// output's, so the down projection may have no bias.
class SharedExpert {
 public:
  SharedExpert(const SharedExpertSpec& spec, Parameters& parameters)
      : activation_(spec.down.activation),
        gate_(parameters.take(spec.gate)),
        up_(parameters.take(spec.up)),
        down_(parameters.take(spec.down.projection)) {}

  // Returns the residual plus the expert's output, or just the residual if no output is needed.
  Array forward(const LayerCall& layer, Operand normed, const Array& residual, Saved& saved) const {
    const Call& call = layer.call;
    const Activation kind = activation_named(call, activation_);
    const Array logits = Linear(call, gate_, residual.cols, layer.dtype).forward(normed, {}, saved);
    const auto gates =
        call.values<float>(call_torch("aten::sigmoid", call.result(call.cast(logits, DType::f32))),
                           "the shared expert's gates", residual.rows);
    const Array wide = Linear(call, up_, residual.cols, layer.dtype).forward(normed, {}, saved);
    saved.push({gates.owner, wide.owner});
    Operand activated =
        Operand::of(call.empty(wide.rows, activated_width(call, kind, wide.cols), wide.dtype));
    call.launch(ActivationForward{kind, wide, activated.values, gates.data});
    Linear down(call, down_, activated.values.cols, layer.dtype);
    call.require(down.width() == residual.cols, "the shared expert returns ", down.width(),
                 " elements for rows of ", residual.cols);
    if (layer.options.needs_output) return down.forward(activated, residual, saved);
    down.save_without_output(activated, saved);
    return residual;
  }

  // Returns the gradient of `normed`.
  Array backward(LayerCall& layer, Operand grad_y, const Array& normed, Saved& saved, Sinks& sinks) const {
    const Call& call = layer.call;
    const Activation kind = activation_named(call, activation_);
    const int64_t rows = normed.rows;
    Linear gate(call, gate_, normed.cols, layer.dtype);
    Linear up(call, up_, normed.cols, layer.dtype);
    Linear down(call, down_, activated_width(call, kind, up.width()), layer.dtype);
    for (Linear* linear : {&gate, &up, &down}) linear->take_sinks(sinks, layer.lora_wgrads);
    down.restore(saved, rows);
    const auto [saved_gates, saved_wide] = saved.pop<2>();
    up.restore(saved, rows);
    gate.restore(saved, rows);

    // The activation's backward kernel overwrites the incoming gradient with the recomputed output.
    const Array activated = down.input_gradient(grad_y);
    const auto gates = call.values<float>(saved_gates.value(), "the shared expert's gates", rows);
    const auto grad_gates = call.empty<float>({rows, 1});
    Operand grad_wide = Operand::of(call.empty(rows, up.width(), layer.dtype));
    call.launch(ActivationBackward{
        kind, call.input(saved_wide.value(), "the activation's input", rows, up.width()), activated,
        grad_wide.values, down.gradients_read_values() ? activated : Array{}, gates.data, grad_gates.data});
    down.parameter_gradients(grad_y, {activated});

    Array grad_normed = up.input_gradient(grad_wide);
    up.parameter_gradients(grad_wide, {normed});
    const Tensor grad_logits = call_torch("aten::sigmoid_backward", grad_gates.tensor(), gates.tensor());
    Operand grad_gate = Operand::of(call.cast(call.input(grad_logits, "the gates' gradient"), layer.dtype));
    gate.add_input_gradient(grad_gate, grad_normed);
    gate.parameter_gradients(grad_gate, {normed});
    return grad_normed;
  }

 private:
  std::string activation_;
  LinearParameters gate_;
  LinearParameters up_;
  LinearParameters down_;
};

class MoeBlock : public Block {
 public:
  MoeBlock(const MoeSpec& spec, Parameters& parameters) : spec_(spec), norm_(parameters.take(2)) {
    const size_t first = parameters.position();
    router_ = parameters.take(LinearSpec{1});
    if (spec.shared) shared_.emplace(*spec.shared, parameters);
    const size_t experts = parameters.position();
    gate_up_ = parameters.take(spec.experts);
    down_ = parameters.take(spec.experts);
    first_expert_parameter_ = experts - first + norm_.size();
    trains_projections_ = parameters.trains_since(first);
  }

  Activations forward(LayerCall& layer, Activations in, Saved& saved) const override {
    const Call& call = layer.call;
    const Array& x = in.x;
    Operand normed = Operand::of(call.empty(x.rows, x.cols, layer.dtype));
    const Tensor moments = norm(call, x).forward(x, {}, spec_.eps, {}, normed.values);

    const Array logits = Linear(call, router_, x.cols, layer.dtype).forward(normed, {}, saved);
    if (const Array bias = call.input(layer.batch.router_bias, "router_bias", x.rows, logits.cols);
        bias.owner)
      call.launch(Add{.a = logits, .b = bias, .out = logits});
    const auto [chosen, weights, load] =
        route(call, logits, layer.batch.valid_rows, spec_.top_k, spec_.normalize,
              layer.options.returns_router_load, layer.batch.replayed);
    layer.results.logits = logits.owner;
    layer.results.load = load;
    layer.results.chosen = chosen;
    const std::vector<Tensor> plan = plan_routing(call, chosen, 0, logits.cols);

    Array y = shared_ ? shared_->forward(layer, normed, x, saved) : x;
    const bool saves_activations = saved.is_wanted() && layer.options.recompute == Recompute::none;
    std::vector<OptionalTensor> activations(ExpertMlp::kSavedTensors);
    if (layer.options.needs_output || saves_activations) {
      auto result =
          experts(call, normed.values, weights, plan).forward(y, saves_activations, down_.trains_weights);
      y = result.y;
      activations = std::move(result.saved);
    }
    for (const OptionalTensor& tensor : activations) saved.push({tensor});
    for (const Tensor& tensor : plan) saved.push({tensor});
    saved.push({x.owner, moments, trains_projections_ ? normed.values.owner : std::nullopt, logits.owner,
                chosen, weights});
    return {y};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const override {
    const Call& call = layer.call;
    const auto [saved_x, moments, saved_normed, saved_logits, chosen, weights] = saved.pop<6>();
    const Array x = call.input(saved_x.value(), "x");
    const Array grad_y = call.cast(call.input(grad.x.owner, "grad_y", x.rows, x.cols), layer.dtype);
    Norm block_norm = norm(call, x);
    Linear router(call, router_, x.cols, layer.dtype);
    Sinks expert_sinks = sinks.after(first_expert_parameter_);
    block_norm.take_sinks(sinks);
    router.take_sinks(sinks, layer.lora_wgrads);

    // Frozen projections that recompute nothing read only the shape of their input.
    Array normed = saved_normed ? call.input(saved_normed, "normed", x.rows, x.cols) : grad_y;
    if (!saved_normed && layer.options.recompute != Recompute::none) {
      normed = call.empty(x.rows, x.cols, layer.dtype);
      block_norm.forward(x, {}, spec_.eps, {}, normed);
    }
    const auto plan_tensors = saved.pop<kPlanTensors>();
    const std::vector<Tensor> plan = all_present({plan_tensors.begin(), plan_tensors.end()});
    auto activations = saved.pop<ExpertMlp::kSavedTensors>();
    const OptionalTensor fp8_activation = activations[ExpertMlp::kFp8Activation];
    const Array grad_shared =
        shared_ ? shared_->backward(layer, Operand::of(grad_y), normed, saved, sinks) : Array{};
    const auto [grad_normed, grad_weights, deferred] =
        experts(call, normed, weights.value(), plan)
            .backward(grad_y, activations, expert_sinks, layer.defers_wgrad, grad_shared);
    activations = {};
    if (layer.defers_wgrad) {
      layer.deferred = {fp8_activation};
      for (const auto* tensors : {&plan, &deferred})
        layer.deferred.insert(layer.deferred.end(), tensors->begin(), tensors->end());
    }

    const Array logits = call.input(saved_logits.value(), "logits", x.rows, router.width());
    Operand grad_logits = Operand::of(route_gradient(call, logits, chosen.value(), weights.value(),
                                                     grad_weights, layer.grad_load, spec_.normalize));
    if (const Array given = call.input(layer.grad_logits, "grad_logits", x.rows, logits.cols); given.owner)
      call.launch(Add{.a = grad_logits.values, .b = given, .out = grad_logits.values});
    router.restore(saved, x.rows);
    router.add_input_gradient(grad_logits, grad_normed);
    router.parameter_gradients(grad_logits, {normed});
    return {block_norm.backward(x, moments.value(), grad_normed, grad.x.owner, {})};
  }

 private:
  Norm norm(const Call& call, const Array& x) const { return {call, norm_, x.cols, spec_.norm}; }

  Experts experts(const Call& call, const Array& x, const Tensor& weights,
                  const std::vector<Tensor>& plan) const {
    const SegmentList both{{gate_up_.segments.tensors.begin(), down_.segments.tensors.end()},
                           {gate_up_.segments.numbers.begin(), down_.segments.numbers.end()}};
    const std::array copies{gate_up_.fp8_copy, down_.fp8_copy};
    return {call, x, weights, plan, both, spec_.experts.recipe, copies};
  }

  MoeSpec spec_;
  std::vector<OptionalTensor> norm_;
  LinearParameters router_;
  std::optional<SharedExpert> shared_;
  LinearParameters gate_up_;
  LinearParameters down_;
  size_t first_expert_parameter_;
  bool trains_projections_;
};

}  // namespace

std::unique_ptr<Block> make_moe(const MoeSpec& spec, Parameters& parameters) {
  return std::make_unique<MoeBlock>(spec, parameters);
}

}  // namespace tigon
