#include "ops/projection.h"

#include "kernels/add/add.h"
#include "ops/products.h"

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

Array activation_gradient(const Call& call, Activation kind, const Array& x, const Array& grad_y,
                          const Array& y) {
  Array grad_x = call.empty(x.rows, x.cols, x.dtype);
  call.launch(ActivationBackward{.kind = kind, .x = x, .grad_y = grad_y, .grad_x = grad_x, .y = y});
  return grad_x;
}

Projection::Projection(const Call& call, const std::vector<OptionalTensor>& parameters, size_t first,
                       int64_t depth)
    : call_(call), depth_(depth) {
  call.require(parameters.size() > first && (parameters.size() - first) % 2 == 0,
               "parameters must end in (weight, bias) pairs");
  for (size_t i = first; i < parameters.size(); i += 2) {
    call.require(parameters[i].has_value(), "parameter ", i, " is a weight, and cannot be None");
    const Array weight = call.input(parameters[i], "weight", kAnySize, depth);
    segments_.push_back({width_, weight, call.input(parameters[i + 1], "bias", 1, weight.rows)});
    width_ += weight.rows;
  }
}

bool Projection::take_sinks(Sinks& sinks) {
  bool any = false;
  for (Segment& segment : segments_) {
    segment.weight_sink = sinks.take(segment.weight);
    segment.bias_sink = sinks.take(segment.bias);
    any = any || segment.weight_sink.wanted();
  }
  return any;
}

Array Projection::forward(const Array& x, const Array& residual) const {
  const bool fuses_residual = residual.owner && residual.dtype == x.dtype;
  const auto with_residual = [&](const Array& y) {
    if (!residual.owner || fuses_residual) return y;
    Array sum = call_.empty(x.rows, width_, residual.dtype);
    call_.launch(Add{.a = y, .b = residual, .out = sum});
    return sum;
  };
  const Array y = call_.empty(x.rows, width_, x.dtype);
  if ((fuses_residual || segments_.size() > 1) &&
      run_fused({.a = x, .side = fuses_residual ? residual : Array{}, .out = y}))
    return with_residual(y);
  for (const Segment& segment : segments_) {
    const Array out = segment.part_of(y);
    Array addend = segment.bias;
    if (fuses_residual) {
      call_.launch(Add{.a = segment.part_of(residual), .b = segment.bias.repeated(out.rows), .out = out});
      addend = out;
    }
    multiply(call_, x, call_.cast(segment.weight, x.dtype), /*transposed=*/true, addend, out);
  }
  return with_residual(y);
}

AroundActivation Projection::forward_into(Activation kind, const Array& x, bool keeps_input) const {
  call_.require(kind != Activation::none, "activation is 'none'. Use swiglu, geglu, gelu_tanh or gelu_erf.");
  {
    AroundActivation both{keeps_input ? call_.empty(x.rows, width_, x.dtype) : Array{},
                          call_.empty(x.rows, activated_width(call_, kind, width_), x.dtype)};
    if (run_fused({.a = x, .activation = kind, .out = both.input, .activated = both.output})) return both;
  }
  const Array input = forward(x);
  return {keeps_input ? input : Array{}, activate(call_, kind, input)};
}

Array Projection::input_gradient(const Array& grad_y) const {
  Array grad_x = call_.empty(grad_y.rows, depth_, grad_y.dtype);
  if (segments_.size() > 1 && run_fused({.backward = true, .a = grad_y, .out = grad_x})) return grad_x;
  for (const Segment& segment : segments_) {
    multiply(call_, segment.part_of(grad_y), call_.cast(segment.weight, grad_y.dtype), /*transposed=*/false,
             segment.first_column == 0 ? Array{} : grad_x, grad_x);
  }
  return grad_x;
}

AroundActivation Projection::gradient_through(Activation kind, const Array& x, const Array& grad_y,
                                              bool needs_output) const {
  {
    AroundActivation both{call_.empty(x.rows, x.cols, x.dtype),
                          needs_output ? call_.empty(x.rows, depth_, x.dtype) : Array{}};
    if (run_fused({.backward = true,
                   .a = grad_y,
                   .activation = kind,
                   .side = x,
                   .out = both.input,
                   .activated = both.output}))
      return both;
  }
  // The activation's backward pass leaves its output where its gradient was.
  const Array buffer = input_gradient(grad_y);
  return {activation_gradient(call_, kind, x, buffer, needs_output ? buffer : Array{}), buffer};
}

bool Projection::run_fused([[maybe_unused]] FusedProduct op) const {
#ifdef TIGON_WITH_CUDA
  if (call_.gpu() == nullptr || segments_.size() > kMaxFusedSegments) return false;
  for (const Segment& segment : segments_) {
    op.weights[op.segments] = segment.weight;
    op.biases[op.segments++] = segment.bias;
  }
  if (!is_worth_fusing(op, *call_.gpu())) return false;
  run(op, *call_.gpu());
  return true;
#else
  return false;
#endif
}

void Projection::parameter_gradients(const Array& grad_y, const Array& x) const {
  for (auto segment = segments_.begin(); segment != segments_.end();) {
    // One product fills the GPU better than several narrow ones.
    const int64_t first = segment->first_column;
    Sink sink = segment->weight_sink;
    while (++segment != segments_.end() && sink.extend(segment->weight_sink)) {
    }
    if (sink.wanted()) outer_product(call_, grad_y.columns(first, sink.gradient.rows), x, sink);
  }
  for (const Segment& segment : segments_) sum_rows(call_, segment.part_of(grad_y), segment.bias_sink);
}

}  // namespace tigon
