// The experts and combine stages of ops/moe/experts.cpp, in FP8. The backward pass leaves the banks'
// gradients to an operator of their own, which can sum several passes while it reads and writes a gradient
// once.
#include <algorithm>

#include "kernels/fp8_swiglu/fp8_swiglu.h"
#include "ops/fp8/projection.h"

namespace tigon {
namespace {

using Parameters = std::vector<OptionalTensor>;
using Term = std::tuple<Tensor, Tensor, Tensor>;
using BackwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;
enum Kept { kPreActivation, kSlabs, kPeaks, kSteepness, kKeptTensors };

// SwiGLU's input and output.
struct Middle {
  Array pre_activation;
  Fp8Operand activated;
  Values<float> steepness;  // as in SwigluToFp8
};

class Fp8Experts {
 public:
  Fp8Experts(const Call& call, const Tensor& x, const Tensor& weights, const std::vector<Tensor>& plan,
             const SegmentList& list, const Parameters& copies)
      : call_(call),
        x_(call.input(x, "x")),
        routing_(call, plan, weights, x_.rows),
        banks_(list.expert_weights(call, routing_.groups().count, x_.cols, x_.dtype)),
        gate_up_(call, {banks_[0]}, routing_.groups(), x_.dtype, copy_of(copies, 0)),
        down_(call, {banks_[1]}, routing_.groups(), x_.dtype, copy_of(copies, 1)) {}

  std::vector<Tensor> forward(const OptionalTensor& residual, bool trains_down, bool keeps) {
    Middle middle = activate(gate_up_.forward(routed(x_, gate_up_, true)), true, keeps && trains_down);
    if (!keeps) middle = {.activated = middle.activated};
    const Array y = routing_.to_tokens(down_.forward(middle.activated),
                                       call_.input(residual, "residual", x_.rows, x_.cols));
    std::vector results{call_.result(y), call_.result(middle.pre_activation)};
    middle.activated.keep(call_, results);
    results.push_back(call_.result(middle.steepness));
    return results;
  }

  BackwardResults backward(const Tensor& grad_y, const std::vector<Tensor>& kept, Sinks& sinks) {
    call_.require(kept.empty() || kept.size() == kKeptTensors,
                  "kept must be what fp8_experts_forward returned after y");
    gate_up_.take_sinks(sinks);
    down_.take_sinks(sinks);
    const bool needs_codes = kept.empty() || gate_up_.trains_weights();
    Fp8Operand x = needs_codes || gate_up_.has_adapters() ? routed(x_, gate_up_, needs_codes) : Fp8Operand{};
    x.encode(call_, false, gate_up_.trains_weights());
    Term down_term;
    const auto [grad_pre, grad_weights] = through_down(grad_y, x, kept, down_term);

    const Array rows = gate_up_.input_gradient(grad_pre);
    gate_up_.small_gradients(grad_pre, x);
    return std::tuple_cat(std::tuple(call_.result(routing_.to_tokens(rows, {})), grad_weights),
                          term(grad_pre, x), down_term);
  }

 private:
  const OptionalTensor& copy_of(const Parameters& copies, size_t bank) const {
    call_.require(copies.size() == 2, "it takes a copy or None for each bank");
    return copies[bank];
  }

  int64_t slots() const { return routing_.slots(); }
  int64_t inner() const { return banks_[1].weight.cols; }
  Array shape(int64_t cols) const { return {{nullptr, x_.dtype, slots(), cols}}; }

  Fp8Operand routed(const Array& tokens, const Fp8Projection& bank, bool in_rows) const {
    return Fp8Operand::routed(call_, routing_, tokens, tokens.rows > 0 && bank.picks_rows(), in_rows);
  }

  // For SwigluToFp8 to fill.
  Fp8Operand result_of_swiglu(int64_t cols, bool needs_values) const {
    const bool has_values = needs_values || !holds_a_slab(call_.gpu(), cols);
    Fp8Operand result =
        Fp8Operand::of(has_values ? call_.empty(slots(), cols, x_.dtype) : shape(cols), routing_.groups());
    result.peaks = call_.empty<float>({slots()});
    return result;
  }

  Middle activate(const Array& pre_activation, bool in_rows, bool in_slabs) const {
    const bool needs_values = in_rows && down_.has_adapters();
    Middle middle{pre_activation, result_of_swiglu(inner(), needs_values), call_.empty<float>({slots()})};
    call_.launch(SwigluToFp8{.x = pre_activation,
                             .scales = routing_.scales(),
                             .result = middle.activated.make_room(call_, in_rows, in_slabs),
                             .peaks = middle.activated.peaks.data,
                             .row_figures = middle.steepness.data});
    if (!needs_values) middle.activated.values = shape(inner());
    return middle;
  }

  Middle restore(const Fp8Operand& x, const std::vector<Tensor>& kept) {
    if (kept.empty()) {
      const Array pre_activation = gate_up_.forward(x);
      const bool trains = gate_up_.trains_weights() || down_.trains_weights();
      return trains ? activate(pre_activation, false, down_.trains_weights()) : Middle{pre_activation};
    }
    return {call_.cast(call_.input(kept[kPreActivation], "pre_activation", slots(), 2 * inner()), x_.dtype),
            Fp8Operand::kept(call_, kept[kSlabs], kept[kPeaks], slots(), inner()),
            call_.values<float>(kept[kSteepness], "the kept steepness", slots())};
  }

  Term term(const Fp8Operand& gradient, const Fp8Operand& input) const {
    const Codes none;
    return {call_.result(gradient.slabs), call_.result(gradient.folded_peak),
            call_.result(gradient.slabs.owner ? input.slabs : none)};
  }

  // Returns the gradients of the pre-activation and of the routing weights.
  std::pair<Fp8Operand, Tensor> through_down(const Tensor& grad_y_in, const Fp8Operand& x,
                                             const std::vector<Tensor>& kept, Term& down_term) {
    const auto [pre_activation, activated, steepness] = restore(x, kept);
    Fp8Operand grad_y =
        routed(call_.cast(call_.input(grad_y_in, "grad_y", x_.rows, x_.cols), x_.dtype), down_, true);
    grad_y.encode(call_, true, down_.trains_weights(), &activated);
    down_term = term(grad_y, kept.empty() ? activated : Fp8Operand{});
    const Fp8Operand grad_activated = down_.routed_gradient(grad_y);

    Fp8Operand grad_pre = result_of_swiglu(2 * inner(), gate_up_.has_adapters());
    ToFp8 codes = grad_pre.make_room(call_, true, gate_up_.trains_weights());
    // The slabs' scale must be known before their values are. E5M2 has range to spare for a bound.
    if (gate_up_.trains_weights()) grad_pre.fold(call_, codes, x, grad_activated.peaks.data, steepness.data);
    const Array shares = call_.empty(1, slots(), DType::f32);
    const Array activated_again = down_.has_adapters() ? grad_activated.values : Array{};
    call_.launch(SwigluToFp8{pre_activation, routing_.scales(), grad_activated.values, codes,
                             grad_pre.peaks.data, static_cast<float*>(shares.data), activated_again});
    down_.small_gradients(grad_y, Fp8Operand::of(activated_again));
    if (!gate_up_.has_adapters()) grad_pre.values = shape(2 * inner());
    return {grad_pre, routing_.weights_gradient(shares)};
  }

  const Call& call_;
  Array x_;
  Routing routing_;
  std::array<Segment, 2> banks_;
  Fp8Projection gate_up_;
  Fp8Projection down_;
};

// Returns y, then what the backward pass takes if it `keeps`.
std::vector<Tensor> fp8_experts_forward(const Tensor& x, const OptionalTensor& residual,
                                        const Tensor& weights, const std::vector<Tensor>& plan,
                                        const Parameters& parameters, const std::vector<double>& lora,
                                        const Parameters& copies, bool trains_down, bool keeps) {
  const Call call("fp8_experts", x);
  return Fp8Experts(call, x, weights, plan, {parameters, lora}, copies).forward(residual, trains_down, keeps);
}

// With nothing kept, it makes that again. Returns the gradients of x and of the routing weights, then for
// each bank three tensors for fp8_bank_gradient, which are empty unless the bank has a sink. It leaves that
// sink alone. The last is also empty if it is among those kept, since a result may not be an argument.
BackwardResults fp8_experts_backward(const Tensor& grad_y, const Tensor& x, const std::vector<Tensor>& kept,
                                     const Tensor& weights, const std::vector<Tensor>& plan,
                                     const Parameters& parameters, const std::vector<double>& lora,
                                     const Parameters& copies, const std::vector<Tensor>& tensors,
                                     const std::vector<int64_t>& modes) {
  const Call call("fp8_experts_backward", grad_y);
  Sinks sinks(call, tensors, modes);
  return Fp8Experts(call, x, weights, plan, {parameters, lora}, copies).backward(grad_y, kept, sinks);
}

// For each pass: those three tensors, and its plan's offsets. `by_size` is from any of the plans.
void fp8_bank_gradient(const std::vector<Tensor>& passes, const Tensor& by_size_in, const Tensor& sink,
                       bool accumulate) {
  enum Field { kGradient, kPeak, kInput, kOffsets, kFields };
  const Call call("fp8_bank_gradient", sink);
  call.require(sink.dim() == 3 && !passes.empty() && passes.size() % kFields == 0,
               "it takes a bank's gradient, and four tensors for each pass");
  call.require(sink.size(1) % kSlabRows == 0 && sink.size(2) % kSlabRows == 0, "the gradient is ",
               sink.size(1), " x ", sink.size(2), ", but FP8 needs multiples of ", kSlabRows);
  const int64_t experts = sink.size(0);
  const auto by_size = call.values<int32_t>(by_size_in, "the plan's order", experts);
  std::vector<Fp8WgradTerm> terms;
  for (auto pass = passes.begin(); pass != passes.end(); pass += kFields) {
    call.require(std::all_of(pass, pass + kFields, [](const Tensor& each) { return each.is_contiguous(); }) &&
                     pass[kGradient].dim() == 3,
                 "a pass must be what fp8_experts_backward returned");
    const int64_t rows = pass[kGradient].size(0) * kSlabRows;
    terms.push_back({call.values<uint8_t>(pass[kGradient], "a gradient", rows * sink.size(1)).data,
                     call.values<float>(pass[kPeak], "a peak", 1).data,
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
      "float[] lora, Tensor?[] copies, bool trains_down, bool keeps) -> Tensor[]");
  define<fp8_experts_backward>(
      library,
      "fp8_experts_backward(Tensor grad_y, Tensor x, Tensor[] kept, Tensor weights, Tensor[] plan, "
      "Tensor?[] parameters, float[] lora, Tensor?[] copies, Tensor(a!)[] sinks, int[] modes) -> "
      "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  define<fp8_bank_gradient>(
      library, "fp8_bank_gradient(Tensor[] passes, Tensor by_size, Tensor(a!) sink, bool accumulate) -> ()");
}

}  // namespace tigon
