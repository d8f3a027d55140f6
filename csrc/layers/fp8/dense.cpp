// The dense operators in FP8: a projection with the norm before it or the residual add after it, and the MLP.
// For the backward pass, they save the input of each trained projection as columnwise FP8 data and amaxes.
// For a frozen projection they return empty tensors instead.
#include "layers/fp8/projection.h"
#include "layers/linear/projection.h"
#include "layers/norm.h"

namespace tigon {
namespace {

using Parameters = std::vector<OptionalTensor>;
constexpr size_t kNormTensors = 2;

Fp8Projection read_projection(const Call& call, const SegmentList& list, int64_t in_features, DType dtype,
                              const OptionalTensor& copy, const std::string& recipe) {
  return {call, recipe, list.read_concatenated(call, in_features, dtype), {}, dtype, copy};
}

// Returns norm(x), cast for the projection that reads it, and the norm's moments.
std::pair<Fp8Operand, Tensor> normalized(const Call& call, const Norm& norm, const Array& x, double eps,
                                         DType dtype, Fp8Projection& projection, bool needs_columnwise) {
  // With per-token scales, the norm writes the rowwise data itself.
  const bool norm_casts = !projection.is_mx();
  const bool needs_values = !norm_casts || projection.has_adapters();
  Fp8Operand y{.values = needs_values ? call.empty(x.rows, x.cols, dtype)
                                      : Array{{nullptr, dtype, x.rows, x.cols}}};
  y.allocate(call, norm_casts, false);
  const Tensor moments = norm.forward(x, {}, eps, {}, y.values, y.rowwise.data, y.amaxes.data);
  projection.cast(y, true, needs_columnwise);
  return {y, moments};
}

// Runs the backward pass of projection(norm(x)), and returns x's gradient.
Array norm_linear_backward(const Norm& norm, Fp8Projection& projection, Fp8Operand grad_y, Fp8Operand normed,
                           const Array& x, const Tensor& moments, const OptionalTensor& grad_sum) {
  projection.cast(grad_y, true, projection.trains_weights(), &normed);
  // The norm's backward pass overwrites its output's gradient with the recomputed output.
  normed.values = projection.dgrad(grad_y);
  Array grad_x =
      norm.backward(x, moments, normed.values, grad_sum, projection.has_adapters() ? normed.values : Array{});
  projection.adapter_and_bias_gradients(grad_y, normed);
  projection.wgrad(grad_y, normed);
  return grad_x;
}

// Returns y, followed by x's columnwise FP8 data and amaxes.
std::vector<Tensor> fp8_linear_forward(const Tensor& x_in, const OptionalTensor& residual,
                                       const Parameters& parameters, const std::vector<double>& lora,
                                       const OptionalTensor& copy, const std::string& recipe, bool trains) {
  const Call call("fp8_linear", x_in);
  const Array values = call.input(x_in, "x");
  Fp8Projection projection =
      read_projection(call, {parameters, lora}, values.cols, values.dtype, copy, recipe);
  Fp8Operand x = Fp8Operand::of(values);
  projection.cast(x, true, trains);
  std::vector results{
      call.result(projection.forward(x, call.input(residual, "residual", x.count, projection.width())))};
  x.append_saved(call, results);
  return results;
}

// x is optional, because only adapters need it.
Tensor fp8_linear_backward(const Tensor& grad_y_in, const OptionalTensor& x_in, const Tensor& columnwise,
                           const Tensor& amaxes, const Parameters& parameters,
                           const std::vector<double>& lora, const OptionalTensor& copy,
                           const std::string& recipe, int64_t in_features, ScalarType type, bool needs_grad_x,
                           const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes) {
  const Call call("fp8_linear_backward", grad_y_in);
  const DType dtype = call.dtype(type, "dtype");
  Fp8Projection projection = read_projection(call, {parameters, lora}, in_features, dtype, copy, recipe);
  Sinks sinks(call, tensors, modes);
  projection.take_sinks(sinks);
  Fp8Operand grad_y =
      Fp8Operand::of(call.cast(call.input(grad_y_in, "grad_y", kAnySize, projection.width()), dtype));
  Fp8Operand x = projection.saved_input(columnwise, amaxes, grad_y.count);
  call.require(x_in || !projection.has_adapters(), "adapters need x");
  x.values = call.cast(call.input(x_in, "x", x.count, in_features), dtype);
  projection.cast(grad_y, needs_grad_x, projection.trains_weights(), &x);
  projection.adapter_and_bias_gradients(grad_y, x);
  projection.wgrad(grad_y, x);
  return call.result(needs_grad_x ? projection.dgrad(grad_y) : Array{});
}

// Returns y and the norm's moments, followed by the columnwise FP8 data and amaxes of norm(x).
std::vector<Tensor> fp8_norm_linear_forward(const Tensor& x_in, const Parameters& parameters,
                                            const std::vector<double>& lora, const OptionalTensor& copy,
                                            const std::string& recipe, double eps, const std::string& kind,
                                            ScalarType type, bool trains) {
  const Call call("fp8_norm_linear", x_in);
  const DType dtype = call.dtype(type, "dtype");
  const Array x = call.input(x_in, "x");
  Fp8Projection projection =
      read_projection(call, {parameters, lora, kNormTensors}, x.cols, dtype, copy, recipe);
  auto [normed, moments] =
      normalized(call, Norm(call, parameters, x.cols, kind), x, eps, dtype, projection, trains);
  std::vector results{call.result(projection.forward(normed)), moments};
  normed.append_saved(call, results);
  return results;
}

Tensor fp8_norm_linear_backward(const Tensor& grad_y_in, const OptionalTensor& grad_sum, const Tensor& x_in,
                                const Tensor& moments, const Tensor& columnwise, const Tensor& amaxes,
                                const Parameters& parameters, const std::vector<double>& lora,
                                const OptionalTensor& copy, const std::string& recipe,
                                const std::string& kind, const std::vector<Tensor>& tensors,
                                const std::vector<int64_t>& modes) {
  const Call call("fp8_norm_linear_backward", grad_y_in);
  const Array x = call.input(x_in, "x");
  Norm norm(call, parameters, x.cols, kind);
  Fp8Projection projection = read_projection(call, {parameters, lora, kNormTensors}, x.cols,
                                             call.dtype(grad_y_in.scalar_type(), "grad_y"), copy, recipe);
  Sinks sinks(call, tensors, modes);
  norm.take_sinks(sinks);
  projection.take_sinks(sinks);
  const Array grad_y = call.input(grad_y_in, "grad_y", x.rows, projection.width());
  return call.result(norm_linear_backward(norm, projection, Fp8Operand::of(grad_y),
                                          projection.saved_input(columnwise, amaxes, x.rows), x, moments,
                                          grad_sum));
}

// The parameters are the norm's, then the segments of the up projection, then the down projection's one
// segment.
struct Mlp {
  Array x;
  DType dtype;
  Activation kind;
  Norm norm;
  Fp8Projection up;
  Fp8Projection down;

  static Mlp read(const Call& call, const Tensor& x_in, const Parameters& parameters,
                  const std::vector<double>& lora, const Parameters& copies, const std::string& recipe,
                  const std::string& norm_kind, ScalarType type, const std::string& activation) {
    const Array x = call.input(x_in, "x");
    const DType dtype = call.dtype(type, "dtype");
    const Activation kind = activation_named(call, activation);
    const SegmentList list{parameters, lora, kNormTensors};
    const size_t last = list.count(call) - 1;
    call.require(last > 0 && copies.size() == 2 && kind != Activation::none,
                 "it takes two projections, an FP8 copy or None for each, and an activation");
    const Parameters first(parameters.begin(), parameters.end() - kSegmentTensors);
    const std::vector<double> first_lora(lora.begin(), lora.end() - 2);
    const auto up = SegmentList{first, first_lora, kNormTensors}.read_concatenated(call, x.cols, dtype);
    const int64_t inner = activated_width(call, kind, up.back().first_column + up.back().width);
    return {x,
            dtype,
            kind,
            {call, parameters, x.cols, norm_kind},
            {call, recipe, up, {}, dtype, copies[0]},
            {call, recipe, {list.read(call, last, "weight", 1, x.cols, inner, dtype)}, {}, dtype, copies[1]}};
  }
};

enum Saved {
  kMoments,
  kPreActivation,
  kUpColumnwise,
  kUpAmaxes,
  kDownColumnwise,
  kDownAmaxes,
  kSavedTensors
};

// Returns y, which is empty unless `computes_output` is set, followed by the tensors for the backward pass,
// which are usable only if `saves` is set.
std::vector<Tensor> fp8_mlp_forward(const Tensor& x_in, const Parameters& parameters,
                                    const std::vector<double>& lora, const Parameters& copies,
                                    const std::string& recipe, double eps, const std::string& kind,
                                    ScalarType type, const std::string& activation, bool trains_up,
                                    bool trains_down, bool saves, bool computes_output) {
  const Call call("fp8_mlp", x_in);
  Mlp mlp = Mlp::read(call, x_in, parameters, lora, copies, recipe, kind, type, activation);
  auto [normed, moments] = normalized(call, mlp.norm, mlp.x, eps, mlp.dtype, mlp.up, saves && trains_up);
  auto [pre_activation, activated] = mlp.up.forward_with_activation(mlp.kind, normed, saves);
  mlp.down.cast(activated, computes_output, saves && trains_down);
  std::vector results{call.result(computes_output ? mlp.down.forward(activated, mlp.x) : Array{}), moments,
                      call.result(pre_activation)};
  normed.append_saved(call, results);
  activated.append_saved(call, results);
  return results;
}

Tensor fp8_mlp_backward(const Tensor& grad_y_in, const Tensor& x_in, const std::vector<Tensor>& saved,
                        const Parameters& parameters, const std::vector<double>& lora,
                        const Parameters& copies, const std::string& recipe, const std::string& kind,
                        ScalarType type, const std::string& activation, const std::vector<Tensor>& tensors,
                        const std::vector<int64_t>& modes) {
  const Call call("fp8_mlp_backward", grad_y_in);
  call.require(saved.size() == kSavedTensors, "saved must be what fp8_mlp_forward returned after y");
  Mlp mlp = Mlp::read(call, x_in, parameters, lora, copies, recipe, kind, type, activation);
  const Array& x = mlp.x;
  Sinks sinks(call, tensors, modes);
  mlp.norm.take_sinks(sinks);
  mlp.up.take_sinks(sinks);
  mlp.down.take_sinks(sinks);

  const auto down_backward = [&] {
    Fp8Operand activated = mlp.down.saved_input(saved[kDownColumnwise], saved[kDownAmaxes], x.rows);
    Fp8Operand grad_y = Fp8Operand::of(call.cast(call.input(grad_y_in, "grad_y", x.rows, x.cols), mlp.dtype));
    mlp.down.cast(grad_y, true, mlp.down.trains_weights(), &activated);
    mlp.down.wgrad(grad_y, activated);
    const Array pre_activation = call.cast(
        call.input(saved[kPreActivation], "the activation's input", x.rows, mlp.up.width()), mlp.dtype);
    const auto result = mlp.down.dgrad_through_activation(mlp.kind, pre_activation, grad_y);
    activated.values = result.activated;
    mlp.down.adapter_and_bias_gradients(grad_y, activated);
    return result.gradient;
  };
  return call.result(norm_linear_backward(mlp.norm, mlp.up, down_backward(),
                                          mlp.up.saved_input(saved[kUpColumnwise], saved[kUpAmaxes], x.rows),
                                          x, saved[kMoments], grad_y_in));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<fp8_linear_forward>(library,
                             "fp8_linear_forward(Tensor x, Tensor? residual, Tensor?[] parameters, float[] "
                             "lora, Tensor? copy, str recipe, bool trains) -> Tensor[]");
  define<fp8_linear_backward>(
      library,
      "fp8_linear_backward(Tensor grad_y, Tensor? x, Tensor columnwise, Tensor amaxes, Tensor?[] parameters, "
      "float[] lora, Tensor? copy, str recipe, int in_features, ScalarType dtype, bool needs_grad_x, "
      "Tensor(a!)[] sinks, int[] modes) -> Tensor");
  define<fp8_norm_linear_forward>(
      library,
      "fp8_norm_linear_forward(Tensor x, Tensor?[] parameters, float[] lora, Tensor? copy, str recipe, float "
      "eps, str kind, ScalarType dtype, bool trains) -> Tensor[]");
  define<fp8_norm_linear_backward>(
      library,
      "fp8_norm_linear_backward(Tensor grad_y, Tensor? grad_sum, Tensor x, Tensor moments, Tensor "
      "columnwise, Tensor amaxes, Tensor?[] parameters, float[] lora, Tensor? copy, str recipe, str kind, "
      "Tensor(a!)[] sinks, int[] modes) -> Tensor");
  define<fp8_mlp_forward>(library,
                          "fp8_mlp_forward(Tensor x, Tensor?[] parameters, float[] lora, Tensor?[] copies, "
                          "str recipe, float eps, str kind, ScalarType dtype, str activation, bool "
                          "trains_up, bool trains_down, bool saves, bool computes_output) -> Tensor[]");
  define<fp8_mlp_backward>(library,
                           "fp8_mlp_backward(Tensor grad_y, Tensor x, Tensor[] saved, Tensor?[] parameters, "
                           "float[] lora, Tensor?[] copies, str recipe, str kind, ScalarType dtype, str "
                           "activation, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
