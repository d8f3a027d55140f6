#include "layers/fp8/recipe.h"

#include <cstdlib>

namespace tigon {
namespace {

// With this variable, the CPU makes the calls that a B200 makes. Tests answer them in torch's place, since no
// other machine can check their arguments.
std::optional<Gpu> imitated_gpu() {
  if (std::getenv("TIGON_TEST_SCALED_MM") == nullptr) return std::nullopt;
  return Gpu{.architecture = 100, .capabilities = capabilities_of(100, kPortableCapabilities.shared_bytes)};
}

std::string fp8_kernels(const Tensor& probe, const std::string& recipe, bool is_grouped) {
  const Kernels kernels = Fp8Recipe::named(Call("fp8_kernels", probe), recipe, is_grouped).kernels;
  if (kernels == Kernels::emulated) return "emulated";
  return kernels == Kernels::sm90 ? "sm90" : "torch";
}

}  // namespace

Fp8Recipe Fp8Recipe::named(const Call& call, const std::string& name, bool is_grouped) {
  const bool is_mx = name == "mxfp8";
  call.require(is_mx || name == "fp8", "the recipe is '", name, "'. Use fp8 or mxfp8.");
  const Operator dense = is_mx ? Operator::mxfp8_gemm : Operator::fp8_gemm;
  const Operator grouped = is_mx ? Operator::mxfp8_grouped_gemm : Operator::fp8_grouped_gemm;
  const std::optional<Gpu> gpu = call.gpu() != nullptr ? *call.gpu() : imitated_gpu();
  return {is_mx, gpu ? kernels_for(is_grouped ? grouped : dense, *gpu) : Kernels::emulated};
}

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<fp8_kernels>(library, "fp8_kernels(Tensor probe, str recipe, bool is_grouped) -> str");
}

}  // namespace tigon
