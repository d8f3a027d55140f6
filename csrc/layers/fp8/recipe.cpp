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

}  // namespace

Fp8Recipe Fp8Recipe::named(const Call& call, const std::string& name, bool is_grouped) {
  const bool is_mx = name == "mxfp8";
  call.require(is_mx || name == "fp8", "the recipe is '", name, "'. Use fp8 or mxfp8.");
  const Operator dense = is_mx ? Operator::mxfp8_gemm : Operator::fp8_gemm;
  const Operator grouped = is_mx ? Operator::mxfp8_grouped_gemm : Operator::fp8_grouped_gemm;
  const std::optional<Gpu> gpu = call.gpu() != nullptr ? *call.gpu() : imitated_gpu();
  return {is_mx, gpu ? kernels_for(is_grouped ? grouped : dense, *gpu) : Kernels::emulated};
}

}  // namespace tigon
