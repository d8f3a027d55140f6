// The experts and combine stages: y[t] = residual[t] + sum_k weight[t, k] * down_e(swiglu(gate_up_e(x[t]))).
// The weight scales the activation rather than the output, so its gradient needs no saved output, and only
// x and the pre-activation are kept for the backward pass.
#include "kernels/activation/activation.h"
#include "kernels/dispatch/dispatch.h"
#include "kernels/gather/gather.h"
#include "ops/products.h"

namespace tigon {
namespace {

// The result of `dispatch`, with the routing weights.
class Routing {
 public:
  Routing(const Call& call, const std::vector<Tensor>& plan, const Tensor& weights, int64_t tokens)
      : call_(call), tokens_(tokens) {
    call.require(plan.size() == 4 && plan[0].numel() >= 2 && plan[1].dim() == 2,
                 "plan must be what tigon.dispatch returned");
    top_k_ = plan[1].size(1);
    offsets_ = call.values<int32_t>(plan[0], "the plan's offsets");
    slot_of_pair_ = call.values<int32_t>(plan[1], "the chosen experts", tokens * top_k_);
    pair_of_slot_ =
        call.values<int32_t>(plan[2], "the plan's pairs", slots_for(tokens * top_k_, groups().count));
    token_of_slot_ = call.values<int32_t>(plan[3], "the plan's tokens", slots());
    weights_ = call.values<float>(weights, "the routing weights", tokens * top_k_);
  }

  int64_t slots() const { return pair_of_slot_.size; }
  int64_t top_k() const { return top_k_; }
  Groups groups() const { return {offsets_.data, offsets_.size - 1}; }
  RowScale scale() const { return {weights_.data, pair_of_slot_.data}; }

  Array to_slots(const Array& tokens, DType dtype) const {
    Array out = call_.empty(slots(), tokens.cols, dtype);
    call_.launch(GatherRows{.source = tokens, .index = token_of_slot_.data, .out = out});
    return out;
  }

  Array to_tokens(const Array& rows, const Array& base) const {
    Array out = call_.empty(tokens_, rows.cols, base.owner ? base.dtype : rows.dtype);
    call_.launch(
        GatherRows{.source = rows, .index = slot_of_pair_.data, .taps = top_k_, .base = base, .out = out});
    return out;
  }

 private:
  const Call& call_;
  int64_t tokens_;
  int64_t top_k_;
  Values<int32_t> offsets_;
  Values<int32_t> slot_of_pair_;
  Values<int32_t> pair_of_slot_;
  Values<int32_t> token_of_slot_;
  Values<float> weights_;
};

struct Bank {
  Array down;     // [E * D, F]
  Array gate_up;  // [E * 2F, D]

  Bank(const Call& call, const Tensor& gate_up_in, const Tensor& down_in, int64_t experts, int64_t width)
      : down(call.input(down_in, "down", experts * width)),
        gate_up(call.input(gate_up_in, "gate_up", experts * 2 * down.cols, width)) {}
};

std::tuple<Tensor, Tensor> experts_forward(const Tensor& x_in, const OptionalTensor& residual,
                                           const Tensor& weights, const std::vector<Tensor>& plan,
                                           const Tensor& gate_up, const Tensor& down) {
  const Call call("experts", x_in);
  const Array x = call.input(x_in, "x");
  const Array base = call.input(residual, "residual", x.rows, x.cols);
  const Routing routing(call, plan, weights, x.rows);
  const Groups groups = routing.groups();
  const Bank bank(call, gate_up, down, groups.count, x.cols);

  const Array pre_activation =
      multiply_groups(call, groups, routing.to_slots(x, x.dtype), call.cast(bank.gate_up, x.dtype), true);
  const Array activated = call.empty(routing.slots(), bank.down.cols, x.dtype);
  call.launch(ActivationForward{
      .kind = Activation::swiglu, .x = pre_activation, .y = activated, .scale = routing.scale()});
  const Array y =
      routing.to_tokens(multiply_groups(call, groups, activated, call.cast(bank.down, x.dtype), true), base);
  return {call.result(y), call.result(pre_activation)};
}

std::tuple<Tensor, Tensor> experts_backward(const Tensor& grad_y, const Tensor& x_in,
                                            const Tensor& pre_activation_in, const Tensor& weights,
                                            const std::vector<Tensor>& plan, const Tensor& gate_up,
                                            const Tensor& down, const std::vector<Tensor>& tensors,
                                            const std::vector<int64_t>& modes) {
  const Call call("experts_backward", grad_y);
  const Array x = call.input(x_in, "x");
  const Routing routing(call, plan, weights, x.rows);
  const Groups groups = routing.groups();
  const Bank bank(call, gate_up, down, groups.count, x.cols);
  const Array pre_activation =
      call.input(pre_activation_in, "pre_activation", routing.slots(), 2 * bank.down.cols);
  Sinks sinks(call, tensors, modes);
  const Sink gate_up_sink = sinks.take(bank.gate_up);
  const Sink down_sink = sinks.take(bank.down);

  const auto grad_weights = call.empty<float>({x.rows, routing.top_k()});
  fill_zero(
      grad_weights.tensor());  // Pairs that went to another rank's experts have no slot to write theirs.
  const Array grad_pre = call.empty(routing.slots(), pre_activation.cols, x.dtype);
  {
    const Array grad_rows = routing.to_slots(call.input(grad_y, "grad_y", x.rows, x.cols), x.dtype);
    // The activation's backward pass leaves its output where its gradient was.
    const Array buffer = multiply_groups(call, groups, grad_rows, call.cast(bank.down, x.dtype), false);
    call.launch(ActivationBackward{.kind = Activation::swiglu,
                                   .x = pre_activation,
                                   .grad_y = buffer,
                                   .grad_x = grad_pre,
                                   .y = down_sink.wanted() ? buffer : Array{},
                                   .scale = routing.scale(),
                                   .grad_scale = grad_weights.data});
    outer_product_groups(call, groups, grad_rows, buffer, down_sink);
  }
  if (gate_up_sink.wanted())
    outer_product_groups(call, groups, grad_pre, routing.to_slots(x, x.dtype), gate_up_sink);
  const Array grad_x =
      routing.to_tokens(multiply_groups(call, groups, grad_pre, call.cast(bank.gate_up, x.dtype), false), {});
  return {call.result(grad_x), grad_weights.tensor()};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<experts_forward>(library,
                          "experts_forward(Tensor x, Tensor? residual, Tensor weights, Tensor[] plan, Tensor "
                          "gate_up, Tensor down) -> (Tensor, Tensor)");
  define<experts_backward>(
      library,
      "experts_backward(Tensor grad_y, Tensor x, Tensor pre_activation, Tensor weights, Tensor[] plan, "
      "Tensor gate_up, Tensor down, Tensor(a!)[] sinks, int[] modes) -> (Tensor, Tensor)");
}

}  // namespace tigon
