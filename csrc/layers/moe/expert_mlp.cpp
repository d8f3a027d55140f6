// The experts' GEMMs in the dtype of their input. Only the pre-activation is saved for the backward pass.
#include "layers/moe/expert_mlp.h"

#include <utility>

#include "kernels/activation/activation.h"
#include "layers/linear/lora.h"
#include "layers/moe/torch_grouped_gemm.h"

namespace tigon {
namespace {

// The gate_up or the down weights of all local experts, in the dtype that the GEMMs run in.
struct ExpertWeights {
  Segment segment;
  Array weight;
  Lora adapters;

  ExpertWeights(const Call& call, const Segment& given, const Groups& groups, DType dtype)
      : segment(given),
        weight(call.cast(given.weight, dtype)),
        adapters(call, {&segment, 1}, groups, dtype) {}
  ExpertWeights(const ExpertWeights&) = delete;
};

class UnquantizedMlp final : public ExpertMlp {
 public:
  UnquantizedMlp(const Call& call, const Array& x, const Routing& routing,
                 const std::array<Segment, 2>& segments)
      : call_(call),
        x_(x),
        routing_(routing),
        groups_(routing.groups()),
        down_(call, segments[1], groups_, x.dtype),
        gate_up_(call, segments[0], groups_, x.dtype),
        torch_gemm_(
            TorchGroupedGemm::if_chosen(call, routing.offsets(), {x, gate_up_.weight, down_.weight})) {
#ifdef TIGON_WITH_CUDA
    fuses_ = call.gpu() != nullptr && !torch_gemm_ && inner() % kSwigluAlignment == 0 &&
             can_fuse({.a = x_, .b = gate_up_.weight, .out = down_.weight});
#endif
  }

  Forward forward(bool saves, bool /*trains_down*/) override {
    const Array activated = slot_buffer(inner());
    const Array pre_activation = activate(activated, saves);
    return {project(down_, {activated}), {pre_activation.owner}};
  }

  Backward backward(const Array& grad_y, const Saved& saved, Sinks& sinks, bool defers_wgrad) override {
    gate_up_.segment.take_sinks(sinks);
    down_.segment.take_sinks(sinks);
    const bool defers_gate_up = defers_wgrad && std::exchange(gate_up_.segment.weight_sink, {}).wanted();
    const bool defers_down = defers_wgrad && std::exchange(down_.segment.weight_sink, {}).wanted();

    Array pre_activation = load_or_recompute(saved[kPreActivation]);
    const Array grad_pre = slot_buffer(2 * inner());
    const auto [grad_scales, activated] =
        backward_through_down(grad_y, pre_activation, grad_pre, defers_down);
    pre_activation = {};
    if (gate_up_.segment.needs_input())
      parameter_gradients(gate_up_, {grad_pre}, gathered_x(gate_up_.segment.weight_sink.wanted()));
    const WgradOperands of_gate_up{.gradient = defers_gate_up ? grad_pre.owner : std::nullopt};
    return {input_gradient(gate_up_, {grad_pre}), grad_scales, {of_gate_up, {.input = activated.owner}}};
  }

 private:
  int64_t inner() const { return down_.weight.cols; }
  Array slot_buffer(int64_t width) const { return call_.empty(routing_.slots(), width, x_.dtype); }

  // Our kernels gather x as they load it, so torch's GEMM needs a copy only for the expert weights
  // themselves.
  GatheredRows gathered_x(bool for_expert_weights = true) const {
    const bool can_gather = torch_gemm_ ? !for_expert_weights : fuses_;
    return routing_.permute(x_, can_gather && !gate_up_.adapters.has_dropout());
  }

  // Multiplies each expert's rows by its weights, or by their transpose, and adds the LoRA term.
  Array expert_gemm(const ExpertWeights& experts, const GatheredRows& rows, bool transposed,
                    const LoraTerm& lora) const {
    const Array& weight = experts.weight;
    if (torch_gemm_) {
      Array out = torch_gemm_->gemm(rows.source, weight, transposed);
      add_lora_term(call_, groups_, lora, transposed, out);
      return out;
    }
    Array out = slot_buffer(transposed ? weight.rows / groups_.count : weight.cols);
    grouped_gemm(call_, groups_, rows, weight, transposed, lora, out);
    return out;
  }

  Array project(const ExpertWeights& experts, const GatheredRows& x) const {
    return expert_gemm(experts, x, /*transposed=*/true, experts.adapters.forward_term(x));
  }

  // Runs the gate_up GEMM and SwiGLU into `activated`, and returns the pre-activation if that is to be saved.
  Array activate(const Array& activated, bool saves_pre_activation) const {
    if (!fuses_) {
      const Array pre_activation = project(gate_up_, gathered_x());
      call_.launch(ActivationForward{Activation::swiglu, pre_activation, activated, routing_.scales()});
      return saves_pre_activation ? pre_activation : Array{};
    }
    Array pre_activation = saves_pre_activation ? slot_buffer(2 * inner()) : Array{};
    const LoraTerm lora = gate_up_.adapters.forward_term(gathered_x());
    launch_fused(GroupedSwiglu{.gemm = {.a = x_,
                                        .a_rows = routing_.permute(x_, true).index,
                                        .b = gate_up_.weight,
                                        .transposed = true,
                                        .groups = groups_,
                                        .lora = lora.view(),
                                        .out = pre_activation},
                               .scales = routing_.scales(),
                               .activated = activated});
    return pre_activation;
  }

  Array load_or_recompute(const OptionalTensor& pre_activation) const {
    if (!pre_activation) return project(gate_up_, gathered_x());
    return call_.cast(call_.input(pre_activation, "pre_activation", routing_.slots(), 2 * inner()), x_.dtype);
  }

  // Runs the backward pass of the down GEMM and of SwiGLU. It fills `grad_pre` and the gradients of down's
  // parameters. Returns the partial gradients of the scales, and with `defers_wgrad` the activation.
  std::tuple<Array, Array> backward_through_down(const Array& grad_y, const Array& pre_activation,
                                                 const Array& grad_pre, bool defers_wgrad) {
    const GatheredRows grad_rows = routing_.permute(grad_y, fuses_);
    const bool fuses = fuses_ && !down_.adapters.has_dropout();
    const bool needs_activated = defers_wgrad || down_.segment.needs_input();
    Array activated = fuses && needs_activated ? slot_buffer(inner()) : Array{};
    const Array partial_grad_scales =
        call_.empty(fuses ? ceil_div(inner(), kSwigluTileWidth) : 1, routing_.slots(), DType::f32);
    if (fuses) {
      const LoraTerm lora = down_.adapters.backward_term(grad_rows);
      launch_fused(GroupedSwigluGradient{.gemm = {.a = grad_y,
                                                  .a_rows = grad_rows.index,
                                                  .b = down_.weight,
                                                  .groups = groups_,
                                                  .lora = lora.view(),
                                                  .out = grad_pre},
                                         .pre_activation = pre_activation,
                                         .scales = routing_.scales(),
                                         .grad_scales = partial_grad_scales,
                                         .activated = activated});
    } else {
      // The activation's backward kernel overwrites the incoming gradient with the recomputed activation.
      activated = input_gradient(down_, grad_rows);
      call_.launch(ActivationBackward{.kind = Activation::swiglu,
                                      .x = pre_activation,
                                      .grad_y = activated,
                                      .grad_x = grad_pre,
                                      .y = needs_activated ? activated : Array{},
                                      .scales = routing_.scales(),
                                      .grad_scales = static_cast<float*>(partial_grad_scales.data)});
    }
    if (down_.segment.needs_input()) parameter_gradients(down_, grad_rows, {activated});
    return {partial_grad_scales, defers_wgrad ? activated : Array{}};
  }

  Array input_gradient(ExpertWeights& experts, const GatheredRows& grad_y) const {
    Array grad_x = expert_gemm(experts, grad_y, /*transposed=*/false, experts.adapters.backward_term(grad_y));
    experts.adapters.add_dropout_dgrad(grad_y, grad_x);
    return grad_x;
  }

  void parameter_gradients(ExpertWeights& experts, const GatheredRows& grad_y, const GatheredRows& x) const {
    const Sink& sink = experts.segment.weight_sink;
    torch_gemm_ ? torch_gemm_->wgrad(grad_y.source, x.source, sink)
                : grouped_wgrad(call_, groups_, grad_y, x, sink);
    experts.adapters.parameter_gradients(grad_y, x);
  }

  template <class Op>
  void launch_fused([[maybe_unused]] const Op& op) const {
#ifdef TIGON_WITH_CUDA
    run(op, *call_.gpu());
#endif
  }

  const Call& call_;
  Array x_;
  const Routing& routing_;
  Groups groups_;
  ExpertWeights down_;     // [E * D, F]
  ExpertWeights gate_up_;  // [E * 2F, D]
  std::optional<TorchGroupedGemm> torch_gemm_;
  bool fuses_ = false;
};

}  // namespace

std::unique_ptr<ExpertMlp> ExpertMlp::unquantized(const Call& call, const Array& x, const Routing& routing,
                                                  const std::array<Segment, 2>& segments) {
  return std::make_unique<UnquantizedMlp>(call, x, routing, segments);
}

}  // namespace tigon
