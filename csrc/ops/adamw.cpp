// The operators for gradient clipping and AdamW. The norm is its own operator, so that ranks can combine
// their norms before the update.
#include "kernels/adamw/update.h"
#include "layers/fp8/operands.h"

namespace tigon {
namespace {

using Tensors = std::vector<Tensor>;

Matrix flat(const Call& call, const Tensor& tensor, const char* name, int64_t size) {
  call.require(tensor.is_contiguous(), name, " must be contiguous");
  const int64_t elements = tensor.numel();
  call.require(elements == size, name, " has ", elements, " elements, but its parameter has ", size);
  call.check_device(tensor, name);
  return {tensor.data_ptr(), call.dtype(tensor.scalar_type(), name), 1, size, size};
}

Tensor gradient_norm(const Tensors& tensors) {
  require(!tensors.empty(), "tigon.gradient_norm: there are no gradients");
  const Call call("gradient_norm", tensors[0]);
  std::vector<Matrix> gradients;
  int64_t chunks = 0;
  for (const Tensor& tensor : tensors) {
    gradients.push_back(flat(call, tensor, "a gradient", tensor.numel()));
    chunks += ceil_div(tensor.numel(), kOptimizerChunk);
  }
  const auto scratch = call.empty<float>({chunks});
  const auto norm = call.empty<float>({});
  call.launch(GradientNorm{gradients, scratch.data, norm.data});
  return norm.tensor();
}

// The leading parameters are the weights of the FP8 `copies`, in order. Copy i has counts[i] of them.
// None of the copies is in MXFP8.
void run_with_fp8_copies(const Call& call, AdamwStep op, const Tensors& parameters, const Tensors& copies,
                         const std::vector<int64_t>& counts) {
  call.require(counts.size() == copies.size(), "there are ", copies.size(), " copies, but ", counts.size(),
               " counts");
  std::vector<Fp8Weights> weights;
  std::vector<AdamwFp8Tensor> with_fp8_copy;
  for (size_t i = 0; i < copies.size(); ++i) {
    const auto first = parameters.begin() + std::ssize(with_fp8_copy);
    call.require(counts[i] > 0 && counts[i] <= parameters.end() - first, "copy ", i, " lacks its parameters");
    weights.push_back(Fp8Weights::of(call, "fp8", {first, first + counts[i]}, copies[i]));
    for (const CastToFp8& speculative : weights.back().speculative_casts()) {
      const AdamwTensor& tensor = op.tensors[with_fp8_copy.size()];
      call.require(is_aligned(tensor),
                   "a parameter with an FP8 copy, and its state, must be aligned to 16 bytes");
      with_fp8_copy.push_back({tensor, speculative.values.cols, speculative.amaxes, speculative.rows_per_amax,
                               speculative.rowwise, speculative.columnwise, speculative.fragment_amaxes});
    }
  }
  op.tensors = op.tensors.subspan(with_fp8_copy.size());
  op.with_fp8_copy = with_fp8_copy;
  call.launch(op);
  for (Fp8Weights& each : weights) each.correct_scales();
}

// Each tensor in a list costs the host about a microsecond. So the step counts are one tensor, in which
// `step_indices` finds each parameter's, and `masters` may be empty if no parameter has one.
void adamw_step_with_fp8_copies(const Tensor& norm_in, const Tensors& parameters, const Tensors& gradients,
                                const Tensors& first_moments, const Tensors& second_moments,
                                const Tensors& masters, const Tensor& steps_in,
                                const std::vector<int64_t>& step_indices, const std::vector<double>& rates,
                                const std::vector<double>& decays, const std::vector<int64_t>& seeds,
                                double beta1, double beta2, double epsilon, double max_norm,
                                const Tensors& copies, const std::vector<int64_t>& counts) {
  const Call call("adamw_step", norm_in);
  const auto norm = call.values<float>(norm_in, "norm", 1);
  const auto steps = call.values<int32_t>(steps_in, "steps");
  call.require(steps_in.is_contiguous(), "steps must be contiguous");
  for (const size_t size : {gradients.size(), first_moments.size(), second_moments.size(),
                            masters.empty() ? parameters.size() : masters.size(), step_indices.size(),
                            rates.size(), decays.size(), seeds.size()}) {
    call.require(size == parameters.size(), "there are ", parameters.size(), " parameters, but a list of ",
                 size, " beside them");
  }
  call.require(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1, "the betas are ", beta1, " and ", beta2,
               ", but must be in [0, 1)");

  std::vector<AdamwTensor> tensors;
  tensors.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int64_t size = parameters[i].numel();
    const Matrix parameter = flat(call, parameters[i], "a parameter", size);
    const Matrix gradient = flat(call, gradients[i], "a gradient", size);
    const Matrix first = flat(call, first_moments[i], "a first moment", size);
    const Matrix second = flat(call, second_moments[i], "a second moment", size);
    const bool has_master = !masters.empty() && masters[i].numel() > 0;
    const Matrix master = has_master ? flat(call, masters[i], "a master weight", size) : Matrix{};
    const DType state = master.present() ? DType::f32 : parameter.dtype;
    // A remainder's bits are passed in a tensor of the parameter's dtype.
    const bool is_remainder = master.dtype == DType::bf16 && parameter.dtype == DType::bf16;
    call.require(state != DType::f16 && (master.dtype == DType::f32 || is_remainder),
                 "a float16 parameter needs a master weight, and masters are float32");
    call.require(gradient.dtype == state && first.dtype == state && second.dtype == state, "parameter ", i,
                 " needs its gradient and moments in ", name_of(state));
    call.require(step_indices[i] >= 0 && step_indices[i] < steps.size, "a step index is ", step_indices[i],
                 ", but there are ", steps.size, " steps");
    tensors.push_back({.parameter = parameter.data,
                       .gradient = gradient.data,
                       .first_moment = first.data,
                       .second_moment = second.data,
                       .master = is_remainder ? nullptr : static_cast<float*>(master.data),
                       .remainder = is_remainder ? static_cast<int16_t*>(master.data) : nullptr,
                       .step = steps.data + step_indices[i],
                       .size = size,
                       .learning_rate = static_cast<float>(rates[i]),
                       .weight_decay = static_cast<float>(decays[i]),
                       .seed = static_cast<uint32_t>(seeds[i]),
                       .parameter_dtype = parameter.dtype,
                       .state_dtype = state});
  }
  const AdamwSettings settings{static_cast<float>(1 - beta1), static_cast<float>(1 - beta2),
                               static_cast<float>(epsilon), static_cast<float>(max_norm), norm.data};
  run_with_fp8_copies(call, {tensors, settings}, parameters, copies, counts);
}

void adamw_step(const Tensor& norm, const Tensors& parameters, const Tensors& gradients,
                const Tensors& first_moments, const Tensors& second_moments, const Tensors& masters,
                const Tensor& steps_in, const std::vector<int64_t>& step_indices,
                const std::vector<double>& rates, const std::vector<double>& decays,
                const std::vector<int64_t>& seeds, double beta1, double beta2, double epsilon,
                double max_norm) {
  adamw_step_with_fp8_copies(norm, parameters, gradients, first_moments, second_moments, masters, steps_in,
                             step_indices, rates, decays, seeds, beta1, beta2, epsilon, max_norm, {}, {});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<gradient_norm>(library, "gradient_norm(Tensor[] gradients) -> Tensor");
  const std::string arguments =
      "Tensor norm, Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] first_moments, "
      "Tensor(c!)[] second_moments, Tensor(d!)[] masters, Tensor(e!) steps, int[] step_indices, "
      "float[] rates, float[] decays, int[] seeds, float beta1, float beta2, float epsilon, float max_norm";
  define<adamw_step>(library, "adamw_step(" + arguments + ") -> ()");
  define<adamw_step_with_fp8_copies>(
      library, "adamw_step_with_fp8_copies(" + arguments + ", Tensor(f!)[] copies, int[] counts) -> ()");
}

}  // namespace tigon
