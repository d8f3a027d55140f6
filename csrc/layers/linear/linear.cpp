#include "layers/linear/linear.h"

#include "kernels/add/add.h"

namespace tigon {

Linear::Linear(const Call& call, const LinearParameters& parameters, int64_t in_features, DType dtype)
    : call_(call), trains_weights_(parameters.trains_weights), trains_adapters_(parameters.trains_adapters) {
  if (parameters.recipe.empty()) {
    plain_.emplace(call, parameters.segments, in_features, dtype);
  } else {
    fp8_.emplace(call, parameters.recipe, parameters.segments.read_concatenated(call, in_features, dtype),
                 Groups{}, dtype, parameters.fp8_copy);
  }
}

bool Linear::gradients_read_values() const {
  return fp8_ ? fp8_->has_adapters() : trains_weights_ || trains_adapters_;
}

Array Linear::forward(Operand& x, const Array& residual, Saved& saved) {
  cast_input(x, /*needs_output=*/true, saved);
  Array y = fp8_ ? fp8_->forward(x, residual) : plain_->forward(x.values, residual);
  save(x, saved);
  return y;
}

std::pair<Array, Operand> Linear::forward_and_activate(Activation kind, Operand& x, Saved& saved) {
  cast_input(x, /*needs_output=*/true, saved);
  std::pair<Array, Operand> result;
  if (fp8_) {
    result = fp8_->forward_with_activation(kind, x, saved.is_wanted());
  } else {
    const auto [input, output] = plain_->forward_and_activate(kind, x.values, saved.is_wanted());
    result = {input, Operand::of(output)};
  }
  save(x, saved);
  return result;
}

void Linear::save_without_output(Operand& x, Saved& saved) {
  cast_input(x, /*needs_output=*/false, saved);
  save(x, saved);
}

void Linear::take_sinks(Sinks& sinks, LoraWgradQueue& queue) {
  if (fp8_) return fp8_->take_sinks(sinks);
  plain_->take_sinks(sinks, queue);
}

void Linear::restore(Saved& saved, int64_t rows) {
  const auto [low_rank, columnwise, amaxes] = saved.pop<3>();
  if (plain_) return plain_->restore(low_rank, rows);
  fp8_input_ = fp8_->saved_input(columnwise, amaxes, rows);
}

Array Linear::input_gradient(Operand& grad_y) {
  cast_gradient(grad_y, /*needs_dgrad=*/true);
  return fp8_ ? fp8_->dgrad(grad_y) : plain_->input_gradient(grad_y.values);
}

void Linear::add_input_gradient(Operand& grad_y, const Array& sum) {
  if (plain_ && !plain_->has_adapters())
    return plain_->segment_dgrads(grad_y.values, sum, /*accumulate=*/true);
  call_.launch(Add{.a = input_gradient(grad_y), .b = sum, .out = sum});
}

std::pair<Operand, Array> Linear::dgrad_through_activation(Activation kind, const Array& x,
                                                           const Array& saved_output, Operand& grad_y) {
  cast_gradient(grad_y, /*needs_dgrad=*/true);
  if (fp8_) {
    const auto [gradient, activated] = fp8_->dgrad_through_activation(kind, x, grad_y);
    return {gradient, activated};
  }
  const auto [gradient, activated] = plain_->dgrad_through_activation(
      kind, x, grad_y.values, gradients_read_values() && !saved_output.owner);
  return {Operand::of(gradient), saved_output.owner ? saved_output : activated};
}

void Linear::parameter_gradients(Operand& grad_y, const ScaledInput& x) {
  if (plain_) return plain_->parameter_gradients(grad_y.values, x);
  cast_gradient(grad_y, /*needs_dgrad=*/false);
  Operand input = std::move(fp8_input_);
  if (x.x.owner) input.values = x.x;
  fp8_->adapter_and_bias_gradients(grad_y, input);
  fp8_->wgrad(grad_y, input);
}

void Linear::cast_input(Operand& x, bool needs_output, const Saved& saved) {
  if (fp8_) fp8_->cast(x, needs_output, saved.is_wanted() && trains_weights_);
}

void Linear::cast_gradient(Operand& grad_y, bool needs_dgrad) {
  if (fp8_) fp8_->cast(grad_y, needs_dgrad, fp8_->trains_weights(), &fp8_input_);
}

void Linear::save(const Operand& x, Saved& saved) const {
  if (plain_) return saved.push({plain_->low_rank().owner, {}, {}});
  saved.push({{}, x.columnwise.owner, x.columnwise.owner ? x.amaxes.owner : std::nullopt});
}

}  // namespace tigon
