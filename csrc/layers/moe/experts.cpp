// The experts' MLP, with the permutation of tokens before it and the weighted sum after it:
//   y[t] = residual[t] + sum_k weight[t, k] * down_e(swiglu(gate_up_e(x[t])))
// The routing weight scales the activation rather than the output, so its gradient needs no saved output.
// Only x and the pre-activation are saved for the backward pass.
#include <algorithm>
#include <deque>

#include "kernels/activation/activation.h"
#include "kernels/decode_experts/decode_experts.h"
#include "kernels/gather/gather.h"
#include "layers/linear/lora.h"
#include "layers/moe/routing.h"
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

using BackwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor>;

class Experts {
 public:
  Experts(const Call& call, const Tensor& x, const Tensor& weights, const std::vector<Tensor>& plan,
          const SegmentList& expert_weights)
      : call_(call),
        x_(call.input(x, "x")),
        routing_(call, plan, weights, x_.rows),
        groups_(routing_.groups()),
        segments_(expert_weights.expert_weights(call, groups_.count, x_.cols, x_.dtype)),
        down_(call, segments_[1], groups_, x_.dtype),
        gate_up_(call, segments_[0], groups_, x_.dtype),
        torch_gemm_(TorchGroupedGemm::if_chosen(call, routing_, {x_, gate_up_.weight, down_.weight})) {
#ifdef TIGON_WITH_CUDA
    fuses_ = call.gpu() != nullptr && !torch_gemm_ && inner() % kSwigluAlignment == 0 &&
             can_fuse({.a = x_, .b = gate_up_.weight, .out = down_.weight});
#endif
  }

  const Array& x() const { return x_; }
  int64_t inner() const { return down_.weight.cols; }

  // Returns the output and, if it is to be saved, the pre-activation.
  std::tuple<Tensor, Tensor> forward(const Array& residual, bool saves_pre_activation) {
    Array activated = slot_buffer(inner());
    const Array pre_activation = activate(activated, saves_pre_activation);
    const Array rows = project(down_, {activated});
    activated = {};
    return {call_.result(routing_.unpermute(rows, residual)), call_.result(pre_activation)};
  }

  // Returns the gradients of x and of the routing weights. With `defers_wgrad` it also returns the operands
  // of the wgrad GEMMs: the pre-activation's gradient and the activation.
  BackwardResults backward(const Array& grad_y, Array pre_activation, Sinks& sinks, bool defers_wgrad) {
    take_sinks(sinks);
    if (!pre_activation.owner) pre_activation = project(gate_up_, gathered_x());
    const Array grad_pre = slot_buffer(2 * inner());
    const auto [grad_weights, activated] =
        backward_through_down(grad_y, pre_activation, grad_pre, defers_wgrad);
    pre_activation = {};
    if (gate_up_.segment.needs_input())
      parameter_gradients(gate_up_, {grad_pre}, gathered_x(gate_up_.segment.weight_sink.wanted()));
    const Array rows = input_gradient(gate_up_, {grad_pre});
    return {call_.result(routing_.unpermute(rows, {})), grad_weights,
            call_.result(defers_wgrad ? grad_pre : Array{}), call_.result(activated)};
  }

  // Returns the sinks of gate_up and of down.
  std::array<Sink, 2> take_sinks(Sinks& sinks) {
    gate_up_.segment.take_sinks(sinks);
    down_.segment.take_sinks(sinks);
    return {gate_up_.segment.weight_sink, down_.segment.weight_sink};
  }

  WgradTerm gate_up_term(const Tensor& grad_pre) const {
    return {groups_, {call_.input(grad_pre, "grad_pre", routing_.slots(), 2 * inner())}, gathered_x()};
  }
  WgradTerm down_term(const Tensor& grad_y, const Tensor& activated) const {
    return {groups_,
            routing_.permute(checked_gradient(grad_y), fuses_),
            {call_.input(activated, "activated", routing_.slots(), inner())}};
  }

  // Adds the deferred wgrad GEMMs into one sink. terms[i] is that of passes[i].
  static void sum_expert_wgrads(const std::deque<Experts>& passes, std::span<const WgradTerm> terms,
                                Sink sink) {
    if (!std::ranges::all_of(passes, [](const Experts& pass) { return pass.torch_gemm_.has_value(); }))
      return sum_wgrads(passes.front().call_, terms, sink);
    for (size_t i = 0; i < terms.size(); ++i) {
      passes[i].expert_wgrad(terms[i].a, terms[i].b, sink);
      sink.accumulate = true;
    }
  }

  Array checked_gradient(const Tensor& grad_y) const {
    return call_.cast(call_.input(grad_y, "grad_y", x_.rows, x_.cols), x_.dtype);
  }

 private:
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

  // Runs the backward pass of the down GEMM and of SwiGLU. It fills `grad_pre` and the gradients of down's
  // parameters. Returns the gradient of the routing weights, and with `defers_wgrad` the activation.
  std::tuple<Tensor, Array> backward_through_down(const Array& grad_y, const Array& pre_activation,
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
    return {routing_.weights_gradient(partial_grad_scales), defers_wgrad ? activated : Array{}};
  }

  Array input_gradient(ExpertWeights& experts, const GatheredRows& grad_y) const {
    Array grad_x = expert_gemm(experts, grad_y, /*transposed=*/false, experts.adapters.backward_term(grad_y));
    experts.adapters.add_dropout_dgrad(grad_y, grad_x);
    return grad_x;
  }

  void expert_wgrad(const GatheredRows& grad_y, const GatheredRows& x, const Sink& sink) const {
    if (torch_gemm_) return torch_gemm_->wgrad(grad_y.source, x.source, sink);
    grouped_wgrad(call_, groups_, grad_y, x, sink);
  }

  void parameter_gradients(ExpertWeights& experts, const GatheredRows& grad_y, const GatheredRows& x) const {
    expert_wgrad(grad_y, x, experts.segment.weight_sink);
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
  Routing routing_;
  Groups groups_;
  std::array<Segment, 2> segments_;
  ExpertWeights down_;     // [E * D, F]
  ExpertWeights gate_up_;  // [E * 2F, D]
  std::optional<TorchGroupedGemm> torch_gemm_;
  bool fuses_ = false;
};

std::tuple<Tensor, Tensor> experts_forward(const Tensor& x, const OptionalTensor& residual,
                                           const Tensor& weights, const std::vector<Tensor>& plan,
                                           const std::vector<OptionalTensor>& parameters,
                                           const std::vector<double>& lora, bool saves_pre_activation) {
  const Call call("experts", x);
  Experts experts(call, x, weights, plan, {parameters, lora});
  return experts.forward(call.input(residual, "residual", experts.x().rows, experts.x().cols),
                         saves_pre_activation);
}

#ifdef TIGON_WITH_CUDA
Array run_decode_experts(const Call& call, DecodeExperts op, const Array& residual) {
  constexpr int64_t kWords = sizeof(ExpertWorkItem) / sizeof(int32_t);
  const Array activated = call.empty(op.pairs(), op.down.cols, op.x.dtype);
  const Array rows = call.empty(op.pairs(), op.x.cols, op.x.dtype);
  const auto indices = call.empty<int32_t>({2 * op.pairs() + 1 + kWords * op.max_work_items()});
  op.activated = activated;
  op.rows = rows;
  op.row_of_pair = indices.data;
  op.sorted_pairs = op.row_of_pair + op.pairs();
  op.work_item_count = op.sorted_pairs + op.pairs();
  op.work_items = reinterpret_cast<ExpertWorkItem*>(op.work_item_count + 1);
  run(op, *call.gpu());
  Array y = call.empty(op.x.rows, op.x.cols, residual.owner ? residual.dtype : op.x.dtype);
  call.launch(
      GatherRows{.source = rows, .index = op.row_of_pair, .fan_in = op.top_k, .base = residual, .out = y});
  return y;
}
#endif

// Runs the experts for one decoding step. The tokens chose among `all_experts`, and the weights hold the
// experts from `first_expert` on.
Tensor experts_step(const Tensor& x_in, const OptionalTensor& residual_in, const Tensor& chosen_in,
                    const Tensor& weights_in, int64_t first_expert, [[maybe_unused]] int64_t all_experts,
                    const std::vector<OptionalTensor>& parameters, const std::vector<double>& lora) {
  const Call call("experts_step", x_in);
  const SegmentList expert_weights{parameters, lora};
  call.require(expert_weights.count(call) == 2 && parameters[0] && parameters[0]->dim() == 3 &&
                   parameters[0]->size(0) > 0,
               "the weights must be gate_up and down, each with a matrix for every expert");
  const int64_t count = parameters[0]->size(0);
  const Array x = call.input(x_in, "x");
  const Array residual = call.input(residual_in, "residual", x.rows, x.cols);
#ifdef TIGON_WITH_CUDA
  call.require(chosen_in.dim() == 2 && chosen_in.size(1) > 0, "the chosen experts must be [tokens, top_k]");
  const auto chosen = call.values<int32_t>(chosen_in, "the chosen experts", x.rows * chosen_in.size(1));
  const auto weights = call.values<float>(weights_in, "the routing weights", chosen.size);
  if (call.gpu() != nullptr && expert_weights.is_plain(0) && expert_weights.is_plain(1)) {
    const auto [gate_up, down] = expert_weights.expert_weights(call, count, x.cols, x.dtype);
    const DecodeExperts op{x,     chosen.data,    weights.data, chosen_in.size(1), first_expert,
                           count, gate_up.weight, down.weight};
    if (prefers_decode_kernel(op, all_experts)) return call.result(run_decode_experts(call, op, residual));
  }
#endif
  Experts experts(call, x_in, weights_in, plan_routing(call, chosen_in, first_expert, count), expert_weights);
  return std::get<0>(experts.forward(residual, /*saves_pre_activation=*/false));
}

// If the pre-activation was not saved, the backward pass recomputes it.
BackwardResults experts_backward(const Tensor& grad_y, const Tensor& x_in,
                                 const OptionalTensor& pre_activation, const Tensor& weights,
                                 const std::vector<Tensor>& plan,
                                 const std::vector<OptionalTensor>& parameters,
                                 const std::vector<double>& lora, const std::vector<Tensor>& tensors,
                                 const std::vector<int64_t>& modes, bool defers_wgrad) {
  const Call call("experts_backward", grad_y);
  Experts experts(call, x_in, weights, plan, {parameters, lora});
  const Array& x = experts.x();
  Sinks sinks(call, tensors, modes);
  return experts.backward(
      experts.checked_gradient(grad_y),
      call.cast(call.input(pre_activation, "pre_activation", plan[2].numel(), 2 * experts.inner()), x.dtype),
      sinks, defers_wgrad);
}

// Runs the wgrad GEMMs that several backward passes deferred. The experts must have no LoRA adapters.
void experts_wgrad(const std::vector<Tensor>& passes, const std::vector<OptionalTensor>& parameters,
                   const std::vector<double>& lora, const std::vector<Tensor>& tensors,
                   const std::vector<int64_t>& modes) {
  enum Field { kGradY, kX, kGradPre, kActivated, kWeights, kPlan, kFields = kPlan + kPlanTensors };
  require(!passes.empty() && passes.size() % kFields == 0,
          "tigon.experts_wgrad: a pass is grad_y, x, grad_pre, activated, weights and the plan");
  const Call call("experts_wgrad", passes.front());
  std::deque<Experts> all;
  std::vector<WgradTerm> gate_up;
  std::vector<WgradTerm> down;
  for (auto pass = passes.begin(); pass != passes.end(); pass += kFields) {
    const Experts& experts =
        all.emplace_back(call, pass[kX], pass[kWeights], std::vector(pass + kPlan, pass + kFields),
                         SegmentList{parameters, lora});
    gate_up.push_back(experts.gate_up_term(pass[kGradPre]));
    down.push_back(experts.down_term(pass[kGradY], pass[kActivated]));
  }
  Sinks sinks(call, tensors, modes);
  const auto [gate_up_sink, down_sink] = all.front().take_sinks(sinks);
  Experts::sum_expert_wgrads(all, gate_up, gate_up_sink);
  Experts::sum_expert_wgrads(all, down, down_sink);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<experts_forward>(
      library,
      "experts_forward(Tensor x, Tensor? residual, Tensor weights, Tensor[] plan, "
      "Tensor?[] parameters, float[] lora, bool saves_pre_activation) -> (Tensor, Tensor)");
  define<experts_step>(
      library,
      "experts_step(Tensor x, Tensor? residual, Tensor chosen, Tensor weights, int first_expert, "
      "int all_experts, Tensor?[] parameters, float[] lora) -> Tensor");
  define<experts_backward>(
      library,
      "experts_backward(Tensor grad_y, Tensor x, Tensor? pre_activation, Tensor weights, Tensor[] plan, "
      "Tensor?[] parameters, float[] lora, Tensor(a!)[] sinks, int[] modes, bool defers_wgrad) -> "
      "(Tensor, Tensor, Tensor, Tensor)");
  define<experts_wgrad>(
      library,
      "experts_wgrad(Tensor[] passes, Tensor?[] parameters, float[] lora, Tensor(a!)[] sinks, "
      "int[] modes) -> ()");
}

}  // namespace tigon
