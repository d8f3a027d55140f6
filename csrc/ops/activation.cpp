// The operators for an activation alone.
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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<activation_forward>(library,
                             "activation_forward(Tensor x, str activation, Tensor? scales) -> Tensor");
  define<activation_backward>(
      library,
      "activation_backward(Tensor grad_y, Tensor x, str activation, Tensor? scales) -> (Tensor, Tensor)");
}

}  // namespace tigon
