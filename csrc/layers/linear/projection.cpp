#include "layers/linear/projection.h"

#include "kernels/add/add.h"

namespace tigon {

Activation activation_named(const Call& call, const std::string& name) {
  if (name == "swiglu") return Activation::swiglu;
  if (name == "geglu") return Activation::geglu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  if (name == "gelu_erf") return Activation::gelu_erf;
  call.require(name == "none", "activation is '", name, "'. Use none, swiglu, geglu, gelu_tanh or gelu_erf.");
  return Activation::none;
}

int64_t activated_width(const Call& call, Activation kind, int64_t width) {
  call.require(!is_gated(kind) || width % 2 == 0, "x is ", width,
               " wide, but a gated activation takes [gate | up]");
  return is_gated(kind) ? width / 2 : width;
}

Array activate(const Call& call, Activation kind, const Array& x) {
  Array y = call.empty(x.rows, activated_width(call, kind, x.cols), x.dtype);
  call.launch(ActivationForward{.kind = kind, .x = x, .y = y});
  return y;
}

Projection::Projection(const Call& call, const SegmentList& list, int64_t in_features, DType dtype)
    : call_(call),
      segments_(list.read_concatenated(call, in_features, dtype)),
      lora_(call, segments_, {}, dtype),
      in_features_(segments_.front().weight.cols),
      width_(segments_.back().first_column + segments_.back().width) {}

void Projection::take_sinks(Sinks& sinks, LoraWgradQueue& queue) {
  for (Segment& segment : segments_) segment.take_sinks(sinks);
  queue_ = &queue;
}

Array Projection::forward(const Array& x, const Array& residual) {
  return forward(x, forward_term(x), residual);
}

LoraTerm Projection::forward_term(const Array& x) {
  FusedLora* fused = lora_.fused();
  LoraTerm term = fused != nullptr ? LoraTerm{fused->activations(x)} : lora_.forward_term({x});
  low_rank_ = term.activations;
  return term;
}

LoraTerm Projection::backward_term(const Array& grad_y) {
  FusedLora* fused = lora_.fused();
  return fused != nullptr ? LoraTerm{fused->grad_activations(grad_y)} : lora_.backward_term({grad_y});
}

Array Projection::forward(const Array& x, const LoraTerm& lora, const Array& residual) {
  const bool fuses_residual = residual.owner && residual.dtype == x.dtype;
  const auto with_residual = [&](const Array& y) {
    if (!residual.owner || fuses_residual) return y;
    Array sum = call_.empty(x.rows, width_, residual.dtype);
    call_.launch(Add{.a = y, .b = residual, .out = sum});
    return sum;
  };
  Array y = call_.empty(x.rows, width_, x.dtype);
  if (!residual.owner && run_with_epilogue({.a = x, .lora = lora.view(), .out = y})) return y;
  if ((fuses_residual || segments_.size() > 1 || lora.present()) &&
      run_fused({.a = x, .lora = lora.view(), .aux = fuses_residual ? residual : Array{}, .out = y}))
    return with_residual(y);
  // A GEMM reads its addend while it computes, so writing the term first is cheaper than adding it
  // afterwards.
  const FusedLora* fused = lora_.fused();
  if (fused != nullptr) fused->write_term(lora.activations, fuses_residual ? residual : Array{}, y);
  for (const Segment& segment : segments_) {
    const Array out = segment.part_of(y);
    Array addend = segment.bias;
    if (fused != nullptr && segment.adapter.rank > 0) {
      addend = out;
    } else if (fuses_residual) {
      call_.launch(Add{.a = segment.part_of(residual), .b = segment.bias.repeated(out.rows), .out = out});
      addend = out;
    }
    gemm(call_, x, call_.cast(segment.weight, x.dtype), /*transposed=*/true, addend, out);
  }
  if (lora.present() && fused == nullptr)
    gemm(call_, lora.activations, lora.factor, /*transposed=*/true, y, y);
  return with_residual(y);
}

ActivationPair Projection::forward_and_activate(Activation kind, const Array& x, bool saves_input) {
  call_.require(kind != Activation::none, "activation is 'none'. Use swiglu, geglu, gelu_tanh or gelu_erf.");
  const LoraTerm lora = forward_term(x);
  {
    ActivationPair pair{saves_input ? call_.empty(x.rows, width_, x.dtype) : Array{},
                        call_.empty(x.rows, activated_width(call_, kind, width_), x.dtype)};
    if (run_fused(
            {.a = x, .lora = lora.view(), .activation = kind, .out = pair.input, .activated = pair.output}))
      return pair;
  }
  const Array input = forward(x, lora, {});
  return {saves_input ? input : Array{}, activate(call_, kind, input)};
}

Array Projection::input_gradient(const Array& grad_y) {
  const LoraTerm lora = backward_term(grad_y);
  Array grad_x = call_.empty(grad_y.rows, in_features_, grad_y.dtype);
  if ((has_whole_dgrad_term() &&
       run_with_epilogue({.backward = true, .a = grad_y, .lora = lora.view(), .out = grad_x})) ||
      fused_dgrad(grad_y, lora, grad_x)) {
    queue_->flush(/*overlaps=*/true);
    if (!has_whole_dgrad_term()) lora_.add_dropout_dgrad({grad_y}, grad_x);
  } else if (FusedLora* fused = lora_.fused()) {
    fused->input_gradient(grad_y, {.grad_x = grad_x});
    segment_dgrads(grad_y, grad_x, /*accumulate=*/true);
  } else {
    segment_dgrads(grad_y, grad_x, /*accumulate=*/false);
    if (lora.present()) gemm(call_, lora.activations, lora.factor, /*transposed=*/false, grad_x, grad_x);
    lora_.add_dropout_dgrad({grad_y}, grad_x);
  }
  queue_->flush();
  return grad_x;
}

ActivationPair Projection::dgrad_through_activation(Activation kind, const Array& x, const Array& grad_y,
                                                    bool needs_output) {
  if (has_whole_dgrad_term()) {
    const LoraTerm lora = backward_term(grad_y);
    ActivationPair pair{call_.empty(x.rows, x.cols, x.dtype),
                        needs_output ? call_.empty(x.rows, in_features_, x.dtype) : Array{}};
    if (run_fused({.backward = true,
                   .a = grad_y,
                   .lora = lora.view(),
                   .activation = kind,
                   .aux = x,
                   .out = pair.input,
                   .activated = pair.output}))
      return pair;
  }
  // The activation's backward kernel recomputes its output in place, over that output's gradient.
  if (FusedLora* fused = lora_.fused(); fused != nullptr && kind == Activation::swiglu) {
    ActivationPair pair{call_.empty(x.rows, x.cols, x.dtype), call_.empty(x.rows, in_features_, x.dtype)};
    if (!fused_dgrad(grad_y, {}, pair.output)) segment_dgrads(grad_y, pair.output, /*accumulate=*/false);
    fused->input_gradient(grad_y, {.addend = pair.output,
                                   .gate_up = x,
                                   .grad_x = pair.input,
                                   .activated = needs_output ? pair.output : Array{}});
    return pair;
  }
  const Array buffer = input_gradient(grad_y);
  const Array grad_x = call_.empty(x.rows, x.cols, x.dtype);
  call_.launch(ActivationBackward{
      .kind = kind, .x = x, .grad_y = buffer, .grad_x = grad_x, .y = needs_output ? buffer : Array{}});
  return {grad_x, buffer};
}

bool Projection::fused_dgrad(const Array& grad_y, const LoraTerm& lora, const Array& grad_x) {
  return (segments_.size() > 1 || lora.present()) &&
         run_fused({.backward = true, .a = grad_y, .lora = lora.view(), .out = grad_x});
}

void Projection::segment_dgrads(const Array& grad_y, const Array& grad_x, bool accumulate) const {
  for (const Segment& segment : segments_) {
    gemm(call_, segment.part_of(grad_y), call_.cast(segment.weight, grad_y.dtype), /*transposed=*/false,
         accumulate || segment.first_column > 0 ? grad_x : Array{}, grad_x);
  }
}

bool Projection::run_fused(FusedGemm op) {
  if (segments_.size() > kMaxFusedSegments) return false;
  for (const Segment& segment : segments_) {
    op.weights[op.segments] = segment.weight;
    op.biases[op.segments++] = segment.bias;
  }
  std::vector<LoraAdapter> adapters;
  if (lora_.fused() != nullptr && op.lora.activations.present()) adapters = lora_.fused()->adapters();
  op.adapters = adapters;
  return run_if_worth_fusing(call_, op);
}

bool Projection::run_with_epilogue(FusedGemm op) {
  std::optional<Epilogue> epilogue = std::exchange(offered_, std::nullopt);
  if (!epilogue) return false;
  op.attention = epilogue->pass;
  if (run_fused(op)) accepted_ = std::move(epilogue);
  return accepted_.has_value();
}

void Projection::parameter_gradients(const Array& grad_y, const ScaledInput& input) {
  const Array& x = input.x;
  if (FusedLora* fused = lora_.fused()) {
    fused->parameter_gradients(grad_y, input, *queue_);
  } else {
    lora_.parameter_gradients({grad_y}, {x});
  }
  for (const auto& [first, sink] : joined_weight_sinks(segments_))
    wgrad(call_, grad_y.columns(first, sink.gradient.rows), x, sink);
  for (const Segment& segment : segments_) sum_rows(call_, segment.part_of(grad_y), segment.bias_sink);
}

}  // namespace tigon
