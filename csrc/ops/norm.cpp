// The norms, alone and with the projection that follows them.
#include "layers/norm.h"

#include "layers/linear/projection.h"

namespace tigon {
namespace {

std::tuple<Tensor, Tensor, Tensor> norm_forward(const Tensor& x_in, const OptionalTensor& delta_in,
                                                const std::vector<OptionalTensor>& parameters, double eps,
                                                const std::string& kind, ScalarType dtype) {
  const Call call("norm", x_in);
  const Array x = call.input(x_in, "x");
  const Array delta = call.input(delta_in, "delta", x.rows, x.cols);
  const Array sum = delta_in ? call.empty(x.rows, x.cols, x.dtype) : Array{};
  const Array y = call.empty(x.rows, x.cols, call.dtype(dtype, "dtype"));
  const Tensor moments = Norm(call, parameters, x.cols, kind).forward(x, delta, eps, sum, y);
  return {call.result(y), call.result(sum), moments};
}

Tensor norm_backward(const Tensor& grad_y, const OptionalTensor& grad_sum, const Tensor& sum_in,
                     const Tensor& moments, const std::vector<OptionalTensor>& parameters,
                     const std::string& kind, const std::vector<Tensor>& tensors,
                     const std::vector<int64_t>& modes) {
  const Call call("norm_backward", grad_y);
  const Array sum = call.input(sum_in, "sum");
  Norm norm(call, parameters, sum.cols, kind);
  Sinks sinks(call, tensors, modes);
  norm.take_sinks(sinks);
  return call.result(
      norm.backward(sum, moments, call.input(grad_y, "grad_y", sum.rows, sum.cols), grad_sum, {}));
}

// Returns y, the norm's moments, and LoRA's low-rank activations.
std::tuple<Tensor, Tensor, Tensor> norm_linear_forward(const Tensor& x_in,
                                                       const std::vector<OptionalTensor>& parameters,
                                                       const std::vector<double>& lora, double eps,
                                                       const std::string& kind, ScalarType dtype) {
  const Call call("norm_linear", x_in);
  const Array x = call.input(x_in, "x");
  Projection projection(call, {parameters, lora, 2}, x.cols, call.dtype(dtype, "dtype"));
  const Array normed = call.empty(x.rows, x.cols, call.dtype(dtype, "dtype"));
  const Tensor moments = Norm(call, parameters, x.cols, kind).forward(x, {}, eps, {}, normed);
  const Array y = projection.forward(normed);
  return {call.result(y), moments, call.result(projection.low_rank())};
}

// Returns the pre-activation if it is to be saved, the activation, the norm's moments, and LoRA's low-rank
// activations.
std::tuple<Tensor, Tensor, Tensor, Tensor> norm_linear_activate(const Tensor& x_in,
                                                                const std::vector<OptionalTensor>& parameters,
                                                                const std::vector<double>& lora, double eps,
                                                                const std::string& kind, ScalarType dtype,
                                                                const std::string& activation,
                                                                bool saves_pre_activation) {
  const Call call("norm_linear_activate", x_in);
  const Array x = call.input(x_in, "x");
  Projection projection(call, {parameters, lora, 2}, x.cols, call.dtype(dtype, "dtype"));
  const Array normed = call.empty(x.rows, x.cols, call.dtype(dtype, "dtype"));
  const Tensor moments = Norm(call, parameters, x.cols, kind).forward(x, {}, eps, {}, normed);
  const auto [input, output] =
      projection.forward_and_activate(activation_named(call, activation), normed, saves_pre_activation);
  return {call.result(input), call.result(output), moments, call.result(projection.low_rank())};
}

Tensor norm_linear_backward(const Tensor& grad_y_in, const OptionalTensor& grad_sum, const Tensor& x_in,
                            const Tensor& moments, const OptionalTensor& low_rank,
                            const std::vector<OptionalTensor>& parameters, const std::vector<double>& lora,
                            const std::string& kind, const std::vector<Tensor>& tensors,
                            const std::vector<int64_t>& modes) {
  const Call call("norm_linear_backward", grad_y_in);
  const Array x = call.input(x_in, "x");
  Norm norm(call, parameters, x.cols, kind);
  Projection projection(call, {parameters, lora, 2}, x.cols, call.dtype(grad_y_in.scalar_type(), "grad_y"));
  const Array grad_y = call.input(grad_y_in, "grad_y", x.rows, projection.width());
  projection.restore(low_rank, x.rows);
  Sinks sinks(call, tensors, modes);
  norm.take_sinks(sinks);
  const bool needs_normed = projection.take_sinks(sinks);

  // The norm's backward kernel overwrites the incoming gradient with the recomputed output.
  const Array buffer = projection.input_gradient(grad_y);
  const Array grad_x = norm.backward(x, moments, buffer, grad_sum, needs_normed ? buffer : Array{});
  projection.parameter_gradients(grad_y, buffer);
  return call.result(grad_x);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<norm_forward>(library,
                       "norm_forward(Tensor x, Tensor? delta, Tensor?[] parameters, float eps, str kind, "
                       "ScalarType dtype) -> (Tensor, Tensor, Tensor)");
  define<norm_backward>(library,
                        "norm_backward(Tensor grad_y, Tensor? grad_sum, Tensor sum, Tensor moments, "
                        "Tensor?[] parameters, str kind, Tensor(a!)[] sinks, int[] modes) -> Tensor");
  define<norm_linear_forward>(library,
                              "norm_linear_forward(Tensor x, Tensor?[] parameters, float[] lora, float eps, "
                              "str kind, ScalarType dtype) -> (Tensor, Tensor, Tensor)");
  define<norm_linear_activate>(
      library,
      "norm_linear_activate(Tensor x, Tensor?[] parameters, float[] lora, float eps, str kind, ScalarType "
      "dtype, str activation, bool saves_pre_activation) -> (Tensor, Tensor, Tensor, Tensor)");
  define<norm_linear_backward>(
      library,
      "norm_linear_backward(Tensor grad_y, Tensor? grad_sum, Tensor x, Tensor moments, Tensor? low_rank, "
      "Tensor?[] parameters, float[] lora, str kind, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
