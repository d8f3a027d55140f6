#include "layers/dense.h"

#include <algorithm>
#include <list>

#include "kernels/add/add.h"
#include "layers/linear/decode.h"
#include "layers/linear/linear.h"
#include "layers/norm.h"

namespace tigon {
namespace {

struct NormLinearParameters {
  std::string kind;
  double eps;
  std::vector<OptionalTensor> norm;
  bool trains_norm;
  std::vector<LinearParameters> projections;

  NormLinearParameters(const NormLinearSpec& spec, Parameters& parameters)
      : kind(spec.norm),
        eps(spec.eps),
        norm(parameters.take(2)),
        trains_norm(parameters.trains_since(parameters.position() - 2)) {
    for (const LinearSpec& projection : spec.projections) projections.push_back(parameters.take(projection));
  }
};

Array decode_norm_linear(const LayerCall& layer, const NormLinearParameters& parameters, const Array& x,
                         bool swiglu, const Saved& saved) {
  if (!may_decode(layer, saved) || parameters.projections.size() != 1) return {};
  const Norm norm(layer.call, parameters.norm, x.cols, parameters.kind);
  return decode_norm_linear(layer.call, parameters.projections.front(), x, norm, parameters.eps, swiglu);
}

// A norm and the projections that read it, for one pass over x.
class NormLinear {
 public:
  NormLinear(LayerCall& layer, const NormLinearParameters& parameters, Array x)
      : layer_(layer),
        call_(layer.call),
        parameters_(parameters),
        x_(std::move(x)),
        norm_(call_, parameters.norm, x_.cols, parameters.kind) {
    call_.require(!parameters.projections.empty(), "a norm needs a projection to follow it");
    for (const LinearParameters& projection : parameters.projections)
      width_ += linears_.emplace_back(call_, projection, x_.cols, layer.dtype).width();
  }

  int64_t width() const { return width_; }

  Array forward(Saved& saved) {
    Operand normed = normalize(saved);
    if (linears_.size() == 1) return linears_.front().forward(normed, {}, saved);
    Array y = call_.empty(x_.rows, width_, layer_.dtype);
    int64_t column = 0;
    for (Linear& linear : linears_) {
      call_.launch(Add{.a = linear.forward(normed, {}, saved), .out = y.columns(column, linear.width())});
      column += linear.width();
    }
    return y;
  }

  // Runs `forward` for a mixer, whose first pass the GEMM may take over.
  Activations forward_to(const Block* mixer, Saved& saved) {
    Linear& linear = linears_.front();
    if (mixer != nullptr && linears_.size() == 1) {
      const Array shape{{nullptr, layer_.dtype, x_.rows, width_, width_}};
      linear.offer(call_, [&] { return mixer->forward_epilogue(layer_, shape, saved); });
    }
    return {forward(saved), x_, linear.accepted()};
  }

  std::pair<Array, Operand> forward_and_activate(Activation kind, Saved& saved) {
    if (linears_.size() == 1) {
      Operand normed = normalize(saved);
      return linears_.front().forward_and_activate(kind, normed, saved);
    }
    const Array y = forward(saved);
    return {y, Operand::of(activate(call_, kind, y))};
  }

  void take_sinks(Sinks& sinks) {
    norm_.take_sinks(sinks);
    for (Linear& linear : linears_) linear.take_sinks(sinks, layer_.lora_wgrads);
  }

  // Returns x's gradient plus `grad_residual`, if the layer needs it.
  Array backward(Operand grad_y, const Array& grad_residual, Saved& saved) {
    for (auto linear = linears_.rbegin(); linear != linears_.rend(); ++linear)
      linear->restore(saved, x_.rows);
    const auto [moments, saved_normed] = saved.pop<2>();
    std::vector<Operand> grads = split(std::move(grad_y));
    const bool needs_norm_backward = layer_.needs_grad_x || parameters_.trains_norm;
    if (norm_.only_scales() && x_.dtype == layer_.dtype &&
        std::ranges::all_of(linears_, &Linear::takes_scaled_input)) {
      parameter_gradients(grads, {x_, norm_.moments_of(moments.value(), x_), norm_.weight(), norm_.offset()});
      if (!needs_norm_backward) return {};
      return norm_.backward(x_, moments.value(), normed_gradient(grads), grad_residual.owner, {});
    }
    Array normed = call_.input(saved_normed, "the norm's output", x_.rows, x_.cols);
    const bool recomputes = !normed.owner && std::ranges::any_of(linears_, &Linear::gradients_read_values);
    Array grad_x;
    if (needs_norm_backward) {
      // The norm's backward kernel overwrites the incoming gradient with the recomputed output.
      const Array grad = normed_gradient(grads);
      if (recomputes) normed = grad;
      grad_x = norm_.backward(x_, moments.value(), grad, grad_residual.owner, recomputes ? grad : Array{});
    } else if (recomputes) {
      normed = call_.empty(x_.rows, x_.cols, layer_.dtype);
      norm_.forward(x_, {}, parameters_.eps, {}, normed);
    }
    parameter_gradients(grads, {normed});
    return grad_x;
  }

 private:
  Operand normalize(Saved& saved) {
    const bool needs_values = std::ranges::any_of(linears_, &Linear::reads_values);
    Operand y{.values = needs_values ? call_.empty(x_.rows, x_.cols, layer_.dtype)
                                     : Array{{nullptr, layer_.dtype, x_.rows, x_.cols}}};
    if (std::ranges::any_of(linears_, &Linear::reads_per_token_fp8)) y.allocate(call_, true, false);
    auto [op, moments] = norm_.describe_forward(x_, parameters_.eps, y.values);
    op.fp8_data = y.rowwise.data;
    op.amaxes = y.amaxes.data;
    call_.launch(op);
    const bool saves_y =
        layer_.options.saves_inputs && std::ranges::any_of(linears_, &Linear::gradients_read_values);
    saved.push({moments, saves_y ? y.values.owner : std::nullopt});
    return y;
  }

  // Returns each projection's columns of the gradient.
  std::vector<Operand> split(Operand grad_y) const {
    if (linears_.size() == 1) return {std::move(grad_y)};
    std::vector<Operand> parts;
    int64_t column = 0;
    for (const Linear& linear : linears_) {
      parts.push_back(
          Operand::of(call_.input(grad_y.values.columns(column, linear.width()).tensor(), "grad_y")));
      column += linear.width();
    }
    return parts;
  }

  void parameter_gradients(std::vector<Operand>& grads, const ScaledInput& normed) {
    auto grad = grads.begin();
    for (Linear& linear : linears_) linear.parameter_gradients(*grad++, normed);
  }

  Array normed_gradient(std::vector<Operand>& grads) {
    Array sum;
    auto grad = grads.begin();
    for (Linear& linear : linears_) {
      const Array term = linear.input_gradient(*grad++);
      if (sum.owner) call_.launch(Add{.a = term, .b = sum, .out = term});
      sum = term;
    }
    return sum;
  }

  LayerCall& layer_;
  const Call& call_;
  const NormLinearParameters& parameters_;
  Array x_;
  Norm norm_;
  std::list<Linear> linears_;
  int64_t width_ = 0;
};

// Returns a gradient in the GEMMs' dtype, after checking its shape.
Operand output_gradient(const LayerCall& layer, const Array& grad_y, int64_t rows, int64_t width) {
  layer.call.require(grad_y.rows == rows && grad_y.cols == width, "grad_y is ", grad_y.rows, " x ",
                     grad_y.cols, ", but needs ", rows, " rows of ", width, " elements");
  return Operand::of(layer.call.cast(grad_y, layer.dtype));
}

class NormLinearBlock : public Block {
 public:
  NormLinearBlock(const NormLinearSpec& spec, Parameters& parameters) : parameters_(spec, parameters) {}

  Activations forward(LayerCall& layer, Activations in, Saved& saved) const override {
    if (Array y = decode_norm_linear(layer, parameters_, in.x, /*swiglu=*/false, saved); y.owner)
      return {std::move(y), in.x};
    Activations out = NormLinear(layer, parameters_, in.x).forward_to(layer.next, saved);
    saved.push({in.x.owner});
    return out;
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const override {
    const Array x = layer.call.input(saved.pop<1>()[0].value(), "x");
    NormLinear pass(layer, parameters_, x);
    pass.take_sinks(sinks);
    return {pass.backward(output_gradient(layer, grad.x, x.rows, pass.width()), grad.residual, saved)};
  }

 private:
  NormLinearParameters parameters_;
};

class LinearBlock : public Block {
 public:
  LinearBlock(const ActivationLinearSpec& spec, Parameters& parameters)
      : activation_(spec.activation), parameters_(parameters.take(spec.projection)) {}

  Activations forward(LayerCall& layer, Activations in, Saved& saved) const override {
    const Call& call = layer.call;
    const Activation kind = activation_named(call, activation_);
    const Array x = call.cast(in.x, layer.dtype);
    Operand input = Operand::of(kind == Activation::none ? x : activate(call, kind, x));
    if (Array y = decode_linear(layer, parameters_, input.values, in.residual, saved); y.owner)
      return {std::move(y)};
    Linear linear(call, parameters_, input.values.cols, x.dtype);
    const Array residual = call.input(in.residual.owner, "residual", x.rows, linear.width());
    const Array y = linear.forward(input, residual, saved);
    saved.push({kind != Activation::none || linear.gradients_read_values() ? x.owner : std::nullopt});
    return {y};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const override {
    const Call& call = layer.call;
    const Activation kind = activation_named(call, activation_);
    const Array x = call.input(saved.pop<1>()[0], "x", grad.x.rows);
    Linear linear(call, parameters_, x.owner ? activated_width(call, kind, x.cols) : kAnySize, layer.dtype);
    Operand grad_y = output_gradient(layer, grad.x, grad.x.rows, linear.width());
    linear.take_sinks(sinks, layer.lora_wgrads);
    linear.restore(saved, grad.x.rows);
    if (kind != Activation::none && layer.needs_grad_x) {
      const auto [grad_x, activated] = linear.dgrad_through_activation(kind, x, {}, grad_y);
      linear.parameter_gradients(grad_y, {activated});
      return {grad_x.values, grad.x};
    }
    if (layer.next != nullptr)
      linear.offer(call, [&] { return layer.next->backward_epilogue(layer, saved); });
    const Array grad_x = layer.needs_grad_x ? linear.input_gradient(grad_y) : Array{};
    const bool activates = kind != Activation::none && linear.gradients_read_values();
    linear.parameter_gradients(grad_y, {activates ? activate(call, kind, x) : x});
    return {grad_x, grad.x, linear.accepted()};
  }

 private:
  std::string activation_;
  LinearParameters parameters_;
};

class MlpBlock : public Block {
 public:
  MlpBlock(const MlpSpec& spec, Parameters& parameters)
      : activation_(spec.down.activation),
        up_(spec.up, parameters),
        down_(parameters.take(spec.down.projection)) {}

  Activations forward(LayerCall& layer, Activations in, Saved& saved) const override {
    const bool recomputes = layer.options.recompute != Recompute::none;
    Saved dropped(false);
    Array y = in.x;
    if (layer.options.needs_output || !recomputes)
      y = run(layer, in.x, layer.options.needs_output, recomputes ? dropped : saved);
    saved.push({in.x.owner});
    return {y};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const override {
    const Array x = layer.call.input(saved.pop<1>()[0].value(), "x");
    if (layer.options.recompute != Recompute::none) {
      const TraceRange range(kRecomputeRange);
      run(layer, x, /*needs_output=*/false, saved);
    }
    NormLinear up(layer, up_, x);
    up.take_sinks(sinks);
    Operand grad_wide =
        down_backward(layer, output_gradient(layer, grad.x, x.rows, x.cols), up.width(), saved, sinks);
    return {up.backward(std::move(grad_wide), grad.x, saved)};
  }

 private:
  // Returns the block's output, or x if that is not needed.
  Array run(LayerCall& layer, const Array& x, bool needs_output, Saved& saved) const {
    const Call& call = layer.call;
    const Activation kind = activation_named(call, activation_);
    call.require(kind != Activation::none, "activation is 'none'. Use swiglu, geglu, gelu_tanh or gelu_erf.");
    Array wide;
    Operand activated;
    if (kind == Activation::swiglu) activated = Operand::of(decode_norm_linear(layer, up_, x, true, saved));
    if (!activated.values.owner)
      std::tie(wide, activated) = NormLinear(layer, up_, x).forward_and_activate(kind, saved);
    if (Array y = decode_linear(layer, down_, activated.values, x, saved); y.owner) return y;
    Linear down(call, down_, activated.values.cols, layer.dtype);
    // After a recomputation, saving the activation's output takes no more memory than Hopper's dgrad GEMM
    // needs to write it again. Other kernels write it in place of its gradient.
    const bool is_on_hopper = call.gpu() != nullptr && runs_sm90(Operator::dense_gemm, *call.gpu());
    const bool is_free = layer.options.recompute != Recompute::none && is_on_hopper;
    const bool saves_output =
        (layer.options.saves_inputs || is_free) && down.gradients_read_values() && !down.is_fp8();
    saved.push({std::exchange(wide, {}).owner, saves_output ? activated.values.owner : std::nullopt});
    call.require(down.width() == x.cols, "the MLP returns ", down.width(), " elements for rows of ", x.cols);
    if (needs_output) return down.forward(activated, x, saved);
    down.save_without_output(activated, saved);
    return x;
  }

  // Returns the gradient of the activation's input, which is `wide_width` wide.
  Operand down_backward(LayerCall& layer, Operand grad_y, int64_t wide_width, Saved& saved,
                        Sinks& sinks) const {
    const Call& call = layer.call;
    const Activation kind = activation_named(call, activation_);
    const int64_t width = activated_width(call, kind, wide_width);
    Linear down(call, down_, width, layer.dtype);
    down.take_sinks(sinks, layer.lora_wgrads);
    down.restore(saved, grad_y.count);
    const auto [input, output] = saved.pop<2>();
    const auto [grad_wide, activated] = down.dgrad_through_activation(
        kind, call.input(input.value(), "the activation's input", grad_y.count, wide_width),
        call.input(output, "the activation's output", grad_y.count, width), grad_y);
    down.parameter_gradients(grad_y, {activated});
    return grad_wide;
  }

  std::string activation_;
  NormLinearParameters up_;
  LinearParameters down_;
};

}  // namespace

std::unique_ptr<Block> make_norm_linear(const NormLinearSpec& spec, Parameters& parameters) {
  return std::make_unique<NormLinearBlock>(spec, parameters);
}

std::unique_ptr<Block> make_linear(const ActivationLinearSpec& spec, Parameters& parameters) {
  return std::make_unique<LinearBlock>(spec, parameters);
}

std::unique_ptr<Block> make_mlp(const MlpSpec& spec, Parameters& parameters) {
  return std::make_unique<MlpBlock>(spec, parameters);
}

}  // namespace tigon
