// The operators for a projection, with the activation before it and the residual add after it, and for the
// activation alone.
#include "layers/linear/projection.h"

namespace tigon {
namespace {

Tensor activation_forward(const Tensor& x_in, const std::string& activation,
                          const OptionalTensor& scales_in) {
  const Call call("activation", x_in);
  const Activation kind = activation_named(call, activation);
  const Array x = call.input(x_in, "x");
  const auto scales = call.values<float>(scales_in, "scales", x.rows);
  const Array y = call.empty(x.rows, activated_width(call, kind, x.cols), x.dtype);
  call.launch(ActivationForward{.kind = kind, .x = x, .y = y, .scales = scales.data});
  return call.result(y);
}

std::tuple<Tensor, Tensor> activation_backward(const Tensor& grad_y_in, const Tensor& x_in,
                                               const std::string& activation,
                                               const OptionalTensor& scales_in) {
  const Call call("activation_backward", grad_y_in);
  const Activation kind = activation_named(call, activation);
  const Array x = call.input(x_in, "x");
  const Array grad_y = call.input(grad_y_in, "grad_y", x.rows, activated_width(call, kind, x.cols));
  const auto scales = call.values<float>(scales_in, "scales", x.rows);
  const auto grad_scales = call.empty<float>({scales.size});
  const Array grad_x = call.empty(x.rows, x.cols, x.dtype);
  call.launch(ActivationBackward{.kind = kind,
                                 .x = x,
                                 .grad_y = grad_y,
                                 .grad_x = grad_x,
                                 .scales = scales.data,
                                 .grad_scales = grad_scales.data});
  return {call.result(grad_x), grad_scales.tensor()};
}

// Returns y, and LoRA's low-rank activations.
std::tuple<Tensor, Tensor> linear_forward(const Tensor& x_in, const OptionalTensor& residual,
                                          const std::vector<OptionalTensor>& parameters,
                                          const std::vector<double>& lora, const std::string& activation) {
  const Call call("linear", x_in);
  const Activation kind = activation_named(call, activation);
  const Array x = call.input(x_in, "x");
  Projection projection(call, {parameters, lora}, activated_width(call, kind, x.cols), x.dtype);
  const Array base = call.input(residual, "residual", x.rows, projection.width());
  const Array y = projection.forward(kind == Activation::none ? x : activate(call, kind, x), base);
  return {call.result(y), call.result(projection.low_rank())};
}

Tensor linear_backward(const Tensor& grad_y_in, const Tensor& x_in, const OptionalTensor& low_rank,
                       const std::vector<OptionalTensor>& parameters, const std::vector<double>& lora,
                       const std::string& activation, bool needs_grad_x, const std::vector<Tensor>& tensors,
                       const std::vector<int64_t>& modes) {
  const Call call("linear_backward", grad_y_in);
  const Activation kind = activation_named(call, activation);
  const Array x = call.input(x_in, "x");
  Projection projection(call, {parameters, lora}, activated_width(call, kind, x.cols), x.dtype);
  const Array grad_y = call.cast(call.input(grad_y_in, "grad_y", x.rows, projection.width()), x.dtype);
  projection.restore(low_rank, x.rows);
  Sinks sinks(call, tensors, modes);
  const bool needs_activated = projection.take_sinks(sinks);

  if (kind == Activation::none || !needs_grad_x) {
    projection.parameter_gradients(
        grad_y, kind == Activation::none || !needs_activated ? x : activate(call, kind, x));
    return call.result(needs_grad_x ? projection.input_gradient(grad_y) : Array{});
  }
  const auto [grad_x, activated] = projection.dgrad_through_activation(kind, x, grad_y, needs_activated);
  projection.parameter_gradients(grad_y, activated);
  return call.result(grad_x);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<activation_forward>(library,
                             "activation_forward(Tensor x, str activation, Tensor? scales) -> Tensor");
  define<activation_backward>(
      library,
      "activation_backward(Tensor grad_y, Tensor x, str activation, Tensor? scales) -> (Tensor, Tensor)");
  define<linear_forward>(library,
                         "linear_forward(Tensor x, Tensor? residual, Tensor?[] parameters, float[] lora, str "
                         "activation) -> (Tensor, Tensor)");
  define<linear_backward>(
      library,
      "linear_backward(Tensor grad_y, Tensor x, Tensor? low_rank, Tensor?[] parameters, float[] lora, "
      "str activation, bool needs_grad_x, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
