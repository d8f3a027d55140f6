// The dense stages in FP8: a projection with the norm before it and the residual add after it, and the MLP.
// They keep each trained projection's input as slabs and peaks, and give empty tensors for the others.
#include "ops/fp8/projection.h"
#include "ops/linear/projection.h"
#include "ops/norm.h"

namespace tigon {
namespace {

using Parameters = std::vector<OptionalTensor>;
constexpr size_t kNormTensors = 2;

Fp8Projection read_projection(const Call& call, const SegmentList& list, int64_t depth, DType dtype,
                              const OptionalTensor& copy) {
  return {call, list.side_by_side(call, depth, dtype), {}, dtype, copy};
}

// Returns norm(x) with its rows encoded, and the moments.
std::pair<Fp8Operand, Tensor> normalized(const Call& call, const Norm& norm, const Array& x, double eps,
                                         DType dtype, bool needs_values) {
  Fp8Operand y{
      .values = needs_values ? call.empty(x.rows, x.cols, dtype) : Array{{nullptr, dtype, x.rows, x.cols}},
      .peaks = call.empty<float>({x.rows}),
      .rows = call.empty<uint8_t>({x.rows, x.cols})};
  return {y, norm.forward(x, {}, eps, {}, y.values, y.rows.data, y.peaks.data)};
}

// The backward pass of projection(norm(x)).
Array through_norm(const Call& call, const Norm& norm, Fp8Projection& projection, Fp8Operand grad_y,
                   Fp8Operand normed, const Array& x, const Tensor& moments, const OptionalTensor& grad_sum) {
  grad_y.encode(call, true, projection.trains_weights(), &normed);
  // The norm's backward pass leaves its output where its gradient was.
  normed.values = projection.input_gradient(grad_y);
  Array grad_x =
      norm.backward(x, moments, normed.values, grad_sum, projection.has_adapters() ? normed.values : Array{});
  projection.small_gradients(grad_y, normed);
  projection.weight_gradients(grad_y, normed);
  return grad_x;
}

// Returns y, then the slabs and peaks.
std::vector<Tensor> fp8_linear_forward(const Tensor& x_in, const OptionalTensor& residual,
                                       const Parameters& parameters, const std::vector<double>& lora,
                                       const OptionalTensor& copy, bool trains) {
  const Call call("fp8_linear", x_in);
  const Array values = call.input(x_in, "x");
  Fp8Projection projection = read_projection(call, {parameters, lora}, values.cols, values.dtype, copy);
  Fp8Operand x = Fp8Operand::of(values);
  x.encode(call, true, trains);
  std::vector results{
      call.result(projection.forward(x, call.input(residual, "residual", x.count, projection.width())))};
  x.keep(call, results);
  return results;
}

// Only adapters need x.
Tensor fp8_linear_backward(const Tensor& grad_y_in, const OptionalTensor& x_in, const Tensor& slabs,
                           const Tensor& peaks, const Parameters& parameters, const std::vector<double>& lora,
                           const OptionalTensor& copy, int64_t depth, ScalarType type, bool needs_grad_x,
                           const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes) {
  const Call call("fp8_linear_backward", grad_y_in);
  const DType dtype = call.dtype(type, "dtype");
  Fp8Projection projection = read_projection(call, {parameters, lora}, depth, dtype, copy);
  Sinks sinks(call, tensors, modes);
  projection.take_sinks(sinks);
  Fp8Operand grad_y =
      Fp8Operand::of(call.cast(call.input(grad_y_in, "grad_y", kAnySize, projection.width()), dtype));
  Fp8Operand x = Fp8Operand::kept(call, slabs, peaks, grad_y.count, depth);
  call.require(x_in || !projection.has_adapters(), "adapters need x");
  x.values = call.cast(call.input(x_in, "x", x.count, depth), dtype);
  grad_y.encode(call, needs_grad_x, projection.trains_weights(), &x);
  projection.small_gradients(grad_y, x);
  projection.weight_gradients(grad_y, x);
  return call.result(needs_grad_x ? projection.input_gradient(grad_y) : Array{});
}

// Returns y and the moments, then the slabs and peaks.
std::vector<Tensor> fp8_norm_linear_forward(const Tensor& x_in, const Parameters& parameters,
                                            const std::vector<double>& lora, const OptionalTensor& copy,
                                            double eps, const std::string& kind, ScalarType type,
                                            bool trains) {
  const Call call("fp8_norm_linear", x_in);
  const DType dtype = call.dtype(type, "dtype");
  const Array x = call.input(x_in, "x");
  Fp8Projection projection = read_projection(call, {parameters, lora, kNormTensors}, x.cols, dtype, copy);
  auto [normed, moments] =
      normalized(call, Norm(call, parameters, x.cols, kind), x, eps, dtype, projection.has_adapters());
  normed.encode(call, true, trains);
  std::vector results{call.result(projection.forward(normed)), moments};
  normed.keep(call, results);
  return results;
}

Tensor fp8_norm_linear_backward(const Tensor& grad_y_in, const OptionalTensor& grad_sum, const Tensor& x_in,
                                const Tensor& moments, const Tensor& slabs, const Tensor& peaks,
                                const Parameters& parameters, const std::vector<double>& lora,
                                const OptionalTensor& copy, const std::string& kind,
                                const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes) {
  const Call call("fp8_norm_linear_backward", grad_y_in);
  const Array x = call.input(x_in, "x");
  Norm norm(call, parameters, x.cols, kind);
  Fp8Projection projection = read_projection(call, {parameters, lora, kNormTensors}, x.cols,
                                             call.dtype(grad_y_in.scalar_type(), "grad_y"), copy);
  Sinks sinks(call, tensors, modes);
  norm.take_sinks(sinks);
  projection.take_sinks(sinks);
  const Array grad_y = call.input(grad_y_in, "grad_y", x.rows, projection.width());
  return call.result(through_norm(call, norm, projection, Fp8Operand::of(grad_y),
                                  Fp8Operand::kept(call, slabs, peaks, x.rows, x.cols), x, moments,
                                  grad_sum));
}

// The parameters are the norm's, the first projection's segments, and the second's one.
struct Mlp {
  Array x;
  DType dtype;
  Activation kind;
  Norm norm;
  Fp8Projection up;
  Fp8Projection down;

  static Mlp read(const Call& call, const Tensor& x_in, const Parameters& parameters,
                  const std::vector<double>& lora, const Parameters& copies, const std::string& norm_kind,
                  ScalarType type, const std::string& activation) {
    const Array x = call.input(x_in, "x");
    const DType dtype = call.dtype(type, "dtype");
    const Activation kind = activation_named(call, activation);
    const SegmentList list{parameters, lora, kNormTensors};
    const size_t last = list.count(call) - 1;
    call.require(last > 0 && copies.size() == 2 && kind != Activation::none,
                 "it takes two projections, a copy or None for each, and an activation");
    const Parameters first(parameters.begin(), parameters.end() - kSegmentTensors);
    const std::vector<double> first_lora(lora.begin(), lora.end() - 2);
    const auto up = SegmentList{first, first_lora, kNormTensors}.side_by_side(call, x.cols, dtype);
    const int64_t inner = activated_width(call, kind, up.back().first_column + up.back().width);
    return {x,
            dtype,
            kind,
            {call, parameters, x.cols, norm_kind},
            {call, up, {}, dtype, copies[0]},
            {call, {list.read(call, last, "weight", 1, x.cols, inner, dtype)}, {}, dtype, copies[1]}};
  }
};

enum Kept { kMoments, kWide, kUpSlabs, kUpPeaks, kDownSlabs, kDownPeaks, kKeptTensors };

// Returns y if it `finishes`, then what the backward pass takes, which is worth anything only if it `keeps`.
std::vector<Tensor> fp8_mlp_forward(const Tensor& x_in, const Parameters& parameters,
                                    const std::vector<double>& lora, const Parameters& copies, double eps,
                                    const std::string& kind, ScalarType type, const std::string& activation,
                                    bool trains_up, bool trains_down, bool keeps, bool finishes) {
  const Call call("fp8_mlp", x_in);
  Mlp mlp = Mlp::read(call, x_in, parameters, lora, copies, kind, type, activation);
  auto [normed, moments] = normalized(call, mlp.norm, mlp.x, eps, mlp.dtype, mlp.up.has_adapters());
  normed.encode(call, true, keeps && trains_up);
  auto [wide, activated] = mlp.up.forward_into(mlp.kind, normed, keeps);
  activated.encode(call, finishes, keeps && trains_down);
  std::vector results{call.result(finishes ? mlp.down.forward(activated, mlp.x) : Array{}), moments,
                      call.result(wide)};
  normed.keep(call, results);
  activated.keep(call, results);
  return results;
}

Tensor fp8_mlp_backward(const Tensor& grad_y_in, const Tensor& x_in, const std::vector<Tensor>& kept,
                        const Parameters& parameters, const std::vector<double>& lora,
                        const Parameters& copies, const std::string& kind, ScalarType type,
                        const std::string& activation, const std::vector<Tensor>& tensors,
                        const std::vector<int64_t>& modes) {
  const Call call("fp8_mlp_backward", grad_y_in);
  call.require(kept.size() == kKeptTensors, "kept must be what fp8_mlp_forward returned after y");
  Mlp mlp = Mlp::read(call, x_in, parameters, lora, copies, kind, type, activation);
  const Array& x = mlp.x;
  Sinks sinks(call, tensors, modes);
  mlp.norm.take_sinks(sinks);
  mlp.up.take_sinks(sinks);
  mlp.down.take_sinks(sinks);

  const auto through_down = [&] {
    Fp8Operand activated =
        Fp8Operand::kept(call, kept[kDownSlabs], kept[kDownPeaks], x.rows, mlp.down.depth());
    Fp8Operand grad_y = Fp8Operand::of(call.cast(call.input(grad_y_in, "grad_y", x.rows, x.cols), mlp.dtype));
    grad_y.encode(call, true, mlp.down.trains_weights(), &activated);
    mlp.down.weight_gradients(grad_y, activated);
    const Array wide =
        call.cast(call.input(kept[kWide], "the activation's input", x.rows, mlp.up.width()), mlp.dtype);
    const auto through = mlp.down.gradient_through(mlp.kind, wide, grad_y);
    activated.values = through.activated;
    mlp.down.small_gradients(grad_y, activated);
    return through.gradient;
  };
  return call.result(through_norm(call, mlp.norm, mlp.up, through_down(),
                                  Fp8Operand::kept(call, kept[kUpSlabs], kept[kUpPeaks], x.rows, x.cols), x,
                                  kept[kMoments], grad_y_in));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<fp8_linear_forward>(
      library,
      "fp8_linear_forward(Tensor x, Tensor? residual, Tensor?[] parameters, float[] lora, "
      "Tensor? copy, bool trains) -> Tensor[]");
  define<fp8_linear_backward>(library,
                              "fp8_linear_backward(Tensor grad_y, Tensor? x, Tensor slabs, Tensor peaks, "
                              "Tensor?[] parameters, float[] lora, "
                              "Tensor? copy, int depth, ScalarType dtype, bool needs_grad_x, Tensor(a!)[] "
                              "sinks, int[] modes) -> Tensor");
  define<fp8_norm_linear_forward>(library,
                                  "fp8_norm_linear_forward(Tensor x, Tensor?[] parameters, float[] lora, "
                                  "Tensor? copy, float eps, str kind, "
                                  "ScalarType dtype, bool trains) -> Tensor[]");
  define<fp8_norm_linear_backward>(library,
                                   "fp8_norm_linear_backward(Tensor grad_y, Tensor? grad_sum, Tensor x, "
                                   "Tensor moments, Tensor slabs, Tensor peaks, "
                                   "Tensor?[] parameters, float[] lora, Tensor? copy, str kind, Tensor(a!)[] "
                                   "sinks, int[] modes) -> Tensor");
  define<fp8_mlp_forward>(
      library,
      "fp8_mlp_forward(Tensor x, Tensor?[] parameters, float[] lora, Tensor?[] copies, float eps, str kind, "
      "ScalarType dtype, str activation, bool trains_up, bool trains_down, bool keeps, bool finishes) -> "
      "Tensor[]");
  define<fp8_mlp_backward>(
      library,
      "fp8_mlp_backward(Tensor grad_y, Tensor x, Tensor[] kept, Tensor?[] parameters, float[] lora, "
      "Tensor?[] copies, "
      "str kind, ScalarType dtype, str activation, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
