// The operators for a norm alone, or after a residual add.
#include "layers/norm.h"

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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<norm_forward>(library,
                       "norm_forward(Tensor x, Tensor? delta, Tensor?[] parameters, float eps, str kind, "
                       "ScalarType dtype) -> (Tensor, Tensor, Tensor)");
  define<norm_backward>(library,
                        "norm_backward(Tensor grad_y, Tensor? grad_sum, Tensor sum, Tensor moments, "
                        "Tensor?[] parameters, str kind, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
