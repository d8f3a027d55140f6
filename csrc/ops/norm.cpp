// The norms, alone and with the projection that follows them.
#include "kernels/norm/norm.h"

#include "ops/projection.h"

namespace tigon {
namespace {

// A norm's parameters are the first two of a list: its weight, and its bias or None.
class Norm {
 public:
  Norm(const Call& call, const std::vector<OptionalTensor>& parameters, int64_t width,
       const std::string& kind)
      : call_(call), centered_(kind == "layer"), offset_(kind == "rms_from_one" ? 1.0F : 0.0F) {
    call.require(centered_ || offset_ != 0 || kind == "rms", "kind is '", kind,
                 "'. Use rms, rms_from_one or layer.");
    call.require(parameters.size() >= 2 && parameters[0],
                 "parameters must start with the norm's weight and bias");
    call.require(centered_ || !parameters[1], "RMSNorm takes no bias");
    weight_ = call.input(parameters[0], "the norm's weight", 1, width);
    bias_ = call.input(parameters[1], "the norm's bias", 1, width);
  }

  void take_sinks(Sinks& sinks) {
    weight_sink_ = sinks.take(weight_);
    bias_sink_ = sinks.take(bias_);
  }

  // Returns the rows' moments.
  Tensor forward(const Array& x, const Array& delta, double eps, const Array& sum, const Array& y) const {
    const auto moments = call_.empty<float>({x.rows, 2});
    call_.launch(NormForward{.x = x,
                             .delta = delta,
                             .weight = weight_,
                             .bias = bias_,
                             .eps = static_cast<float>(eps),
                             .centered = centered_,
                             .sum = sum,
                             .y = y,
                             .moments = reinterpret_cast<RowMoments*>(moments.data),
                             .offset = offset_});
    return moments.tensor();
  }

  Array backward(const Array& sum, const Tensor& moments, const Array& grad_y, const OptionalTensor& grad_sum,
                 const Array& y) const {
    const auto saved = call_.values<float>(moments, "moments", 2 * sum.rows);
    const Array from_stream = call_.input(grad_sum, "grad_sum", sum.rows, sum.cols);
    Array grad_x = call_.empty(sum.rows, sum.cols, sum.dtype);
    NormBackward op{.sum = sum,
                    .grad_y = grad_y,
                    .grad_sum = from_stream,
                    .weight = weight_,
                    .bias = bias_,
                    .moments = reinterpret_cast<const RowMoments*>(saved.data),
                    .centered = centered_,
                    .grad_x = grad_x,
                    .y = y,
                    .offset = offset_};
    const int64_t slices =
        call_.on_backend([&](const auto& backend) { return norm_partial_rows(op, backend); });
    const Array partials = call_.empty(slices, (centered_ ? 2 : 1) * sum.cols, DType::f32);
    op.partials = partials;
    call_.launch(op);
    centered_ ? sum_rows(call_, partials, weight_sink_, bias_sink_) : sum_rows(call_, partials, weight_sink_);
    return grad_x;
  }

 private:
  const Call& call_;
  bool centered_;
  float offset_;
  Array weight_;
  Array bias_;
  Sink weight_sink_;
  Sink bias_sink_;
};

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

std::tuple<Tensor, Tensor> norm_linear_forward(const Tensor& x_in,
                                               const std::vector<OptionalTensor>& parameters,
                                               const std::vector<double>& lora, double eps,
                                               const std::string& kind, ScalarType dtype) {
  const Call call("norm_linear", x_in);
  const Array x = call.input(x_in, "x");
  const Projection projection(call, {parameters, lora, 2}, x.cols, call.dtype(dtype, "dtype"));
  const Array normed = call.empty(x.rows, x.cols, call.dtype(dtype, "dtype"));
  const Tensor moments = Norm(call, parameters, x.cols, kind).forward(x, {}, eps, {}, normed);
  return {call.result(projection.forward(normed)), moments};
}

// Returns the activation's input if it is kept, its output, and the moments.
std::tuple<Tensor, Tensor, Tensor> norm_linear_activate(const Tensor& x_in,
                                                        const std::vector<OptionalTensor>& parameters,
                                                        const std::vector<double>& lora, double eps,
                                                        const std::string& kind, ScalarType dtype,
                                                        const std::string& activation, bool keeps_input) {
  const Call call("norm_linear_activate", x_in);
  const Array x = call.input(x_in, "x");
  const Projection projection(call, {parameters, lora, 2}, x.cols, call.dtype(dtype, "dtype"));
  const Array normed = call.empty(x.rows, x.cols, call.dtype(dtype, "dtype"));
  const Tensor moments = Norm(call, parameters, x.cols, kind).forward(x, {}, eps, {}, normed);
  const auto [input, output] =
      projection.forward_into(activation_named(call, activation), normed, keeps_input);
  return {call.result(input), call.result(output), moments};
}

Tensor norm_linear_backward(const Tensor& grad_y_in, const OptionalTensor& grad_sum, const Tensor& x_in,
                            const Tensor& moments, const std::vector<OptionalTensor>& parameters,
                            const std::vector<double>& lora, const std::string& kind,
                            const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes) {
  const Call call("norm_linear_backward", grad_y_in);
  const Array x = call.input(x_in, "x");
  Norm norm(call, parameters, x.cols, kind);
  Projection projection(call, {parameters, lora, 2}, x.cols, call.dtype(grad_y_in.scalar_type(), "grad_y"));
  const Array grad_y = call.input(grad_y_in, "grad_y", x.rows, projection.width());
  Sinks sinks(call, tensors, modes);
  norm.take_sinks(sinks);
  const bool needs_normed = projection.take_sinks(sinks);

  // The norm's backward pass leaves its output where its gradient was.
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
                              "str kind, ScalarType dtype) -> (Tensor, Tensor)");
  define<norm_linear_activate>(
      library,
      "norm_linear_activate(Tensor x, Tensor?[] parameters, float[] lora, float eps, str kind, ScalarType "
      "dtype, str activation, bool keeps_input) -> (Tensor, Tensor, Tensor)");
  define<norm_linear_backward>(
      library,
      "norm_linear_backward(Tensor grad_y, Tensor? grad_sum, Tensor x, Tensor moments, Tensor?[] parameters, "
      "float[] lora, str kind, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
