// A projection with the activation before it and the residual add after it, and the activation alone.
#include "kernels/activation/activation.h"
#include "ops/products.h"

namespace tigon {
namespace {

Activation activation_named(const Call& call, const std::string& name) {
  if (name == "swiglu") return Activation::swiglu;
  if (name == "geglu") return Activation::geglu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  if (name == "gelu_erf") return Activation::gelu_erf;
  call.require(name == "none", "activation is '", name, "'. Use none, swiglu, geglu, gelu_tanh or gelu_erf.");
  return Activation::none;
}

int64_t activated_width(const Call& call, Activation kind, const Array& x) {
  call.require(!is_gated(kind) || x.cols % 2 == 0, "x is ", x.cols,
               " wide, but a gated activation takes [gate | up]");
  return is_gated(kind) ? x.cols / 2 : x.cols;
}

Array activate(const Call& call, Activation kind, const Array& x) {
  Array y = call.empty(x.rows, activated_width(call, kind, x), x.dtype);
  call.launch(ActivationForward{.kind = kind, .x = x, .y = y});
  return y;
}

Array activation_gradient(const Call& call, Activation kind, const Array& x, const Array& grad_y,
                          const Array& y) {
  Array grad_x = call.empty(x.rows, x.cols, x.dtype);
  call.launch(ActivationBackward{.kind = kind, .x = x, .grad_y = grad_y, .grad_x = grad_x, .y = y});
  return grad_x;
}

Tensor activation_forward(const Tensor& x_in, const std::string& activation) {
  const Call call("activation", x_in);
  const Array x = call.input(x_in, "x");
  return call.result(activate(call, activation_named(call, activation), x));
}

Tensor activation_backward(const Tensor& grad_y, const Tensor& x_in, const std::string& activation) {
  const Call call("activation_backward", grad_y);
  const Activation kind = activation_named(call, activation);
  const Array x = call.input(x_in, "x");
  return call.result(activation_gradient(
      call, kind, x, call.input(grad_y, "grad_y", x.rows, activated_width(call, kind, x)), {}));
}

Tensor linear_forward(const Tensor& x_in, const OptionalTensor& residual,
                      const std::vector<OptionalTensor>& parameters, const std::string& activation) {
  const Call call("linear", x_in);
  const Activation kind = activation_named(call, activation);
  const Array x = call.input(x_in, "x");
  const Projection projection(call, parameters, 0, activated_width(call, kind, x));
  const Array base = call.input(residual, "residual", x.rows, projection.width());
  return call.result(projection.forward(kind == Activation::none ? x : activate(call, kind, x), base));
}

Tensor linear_backward(const Tensor& grad_y_in, const Tensor& x_in,
                       const std::vector<OptionalTensor>& parameters, const std::string& activation,
                       bool needs_grad_x, const std::vector<Tensor>& tensors,
                       const std::vector<int64_t>& modes) {
  const Call call("linear_backward", grad_y_in);
  const Activation kind = activation_named(call, activation);
  const Array x = call.input(x_in, "x");
  Projection projection(call, parameters, 0, activated_width(call, kind, x));
  const Array grad_y = call.cast(call.input(grad_y_in, "grad_y", x.rows, projection.width()), x.dtype);
  Sinks sinks(call, tensors, modes);
  const bool needs_activated = projection.take_sinks(sinks);

  if (kind == Activation::none || !needs_grad_x) {
    projection.parameter_gradients(
        grad_y, kind == Activation::none || !needs_activated ? x : activate(call, kind, x));
    return call.result(needs_grad_x ? projection.input_gradient(grad_y) : Array{});
  }
  // The activation's backward pass leaves its output where its gradient was.
  const Array buffer = projection.input_gradient(grad_y);
  const Array grad_x = activation_gradient(call, kind, x, buffer, needs_activated ? buffer : Array{});
  projection.parameter_gradients(grad_y, buffer);
  return call.result(grad_x);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<activation_forward>(library, "activation_forward(Tensor x, str activation) -> Tensor");
  define<activation_backward>(library,
                              "activation_backward(Tensor grad_y, Tensor x, str activation) -> Tensor");
  define<linear_forward>(
      library, "linear_forward(Tensor x, Tensor? residual, Tensor?[] parameters, str activation) -> Tensor");
  define<linear_backward>(library,
                          "linear_backward(Tensor grad_y, Tensor x, Tensor?[] parameters, str activation, "
                          "bool needs_grad_x, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
