// Clipping and AdamW. The norm is its own operator, so that ranks can combine theirs before the update.
#include "kernels/adamw/adamw.h"

#include "ops/call.h"

namespace tigon {
namespace {

Matrix flat(const Call& call, const Tensor& tensor, const char* name, int64_t size) {
  call.require(tensor.is_contiguous(), name, " must be contiguous");
  call.require(tensor.numel() == size, name, " has ", tensor.numel(), " elements, but its parameter has ",
               size);
  const Array array = call.output(tensor, name);
  return {array.data, array.dtype, 1, size, size};
}

Tensor gradient_norm(const std::vector<Tensor>& tensors) {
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

void adamw_step(const Tensor& norm_in, const std::vector<Tensor>& parameters,
                const std::vector<Tensor>& gradients, const std::vector<Tensor>& first_moments,
                const std::vector<Tensor>& second_moments, const std::vector<Tensor>& masters,
                const std::vector<Tensor>& steps, const std::vector<double>& rates,
                const std::vector<double>& decays, const std::vector<int64_t>& seeds, double beta1,
                double beta2, double epsilon, double max_norm) {
  const Call call("adamw_step", norm_in);
  const auto norm = call.values<float>(norm_in, "norm", 1);
  for (const size_t size : {gradients.size(), first_moments.size(), second_moments.size(), masters.size(),
                            steps.size(), rates.size(), decays.size(), seeds.size()}) {
    call.require(size == parameters.size(), "there are ", parameters.size(), " parameters, but a list of ",
                 size, " beside them");
  }
  call.require(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1, "the betas are ", beta1, " and ", beta2,
               ", but must be in [0, 1)");

  std::vector<AdamwTensor> tensors;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int64_t size = parameters[i].numel();
    const Matrix parameter = flat(call, parameters[i], "a parameter", size);
    const Matrix gradient = flat(call, gradients[i], "a gradient", size);
    const Matrix first = flat(call, first_moments[i], "a first moment", size);
    const Matrix second = flat(call, second_moments[i], "a second moment", size);
    const Matrix master = masters[i].numel() > 0 ? flat(call, masters[i], "a master weight", size) : Matrix{};
    const DType state = master.present() ? DType::f32 : parameter.dtype;
    // A remainder's bits come in a tensor of the parameter's type.
    const bool is_remainder = master.dtype == DType::bf16 && parameter.dtype == DType::bf16;
    call.require(state != DType::f16 && (master.dtype == DType::f32 || is_remainder),
                 "a float16 parameter needs a master weight, and masters are float32");
    call.require(gradient.dtype == state && first.dtype == state && second.dtype == state, "parameter ", i,
                 " needs its gradient and moments in ", name_of(state));
    tensors.push_back({.parameter = parameter.data,
                       .gradient = gradient.data,
                       .first_moment = first.data,
                       .second_moment = second.data,
                       .master = is_remainder ? nullptr : static_cast<float*>(master.data),
                       .remainder = is_remainder ? static_cast<int16_t*>(master.data) : nullptr,
                       .step = call.values<int32_t>(steps[i], "a step count", 1).data,
                       .size = size,
                       .learning_rate = static_cast<float>(rates[i]),
                       .weight_decay = static_cast<float>(decays[i]),
                       .seed = static_cast<uint32_t>(seeds[i]),
                       .parameter_dtype = parameter.dtype,
                       .state_dtype = state});
  }
  call.launch(AdamwStep{tensors,
                        {static_cast<float>(1 - beta1), static_cast<float>(1 - beta2),
                         static_cast<float>(epsilon), static_cast<float>(max_norm), norm.data}});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<gradient_norm>(library, "gradient_norm(Tensor[] gradients) -> Tensor");
  define<adamw_step>(
      library,
      "adamw_step(Tensor norm, Tensor(a!)[] parameters, Tensor[] gradients, Tensor(b!)[] first_moments, "
      "Tensor(c!)[] second_moments, Tensor(d!)[] masters, Tensor(e!)[] steps, float[] rates, float[] decays, "
      "int[] seeds, float beta1, float beta2, float epsilon, float max_norm) -> ()");
}

}  // namespace tigon
