#include <array>
#include <cstdlib>
#include <string_view>

#include "core/architectures.h"
#include "core/error.h"
#include "core/kernel_table.h"
#include "core/launch.cuh"

namespace tigon {
namespace {

// nvcc lists the architectures that it compiles for, each times ten.
constexpr auto kBuiltArchitectures = [] {
  auto list = std::to_array({__CUDA_ARCH_LIST__});
  for (int& each : list) each /= 10;
  return list;
}();

Capabilities allowed_by_environment(const Capabilities& has) {
  const char* variable = std::getenv("TIGON_KERNELS");
  const std::string_view choice = variable == nullptr ? "" : variable;
  if (choice == "portable") return kPortableCapabilities;
  if (choice == "library") return library_only(has);
  require(choice.empty() || choice == "auto", "TIGON_KERNELS is '", choice,
          "'. Set it to auto, library or portable.");
  return has;
}

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, index));
  return value;
}

}  // namespace

Gpu open_gpu(int index, void* stream) {
  const cudaError_t status = cudaSetDevice(index);
  require(status != cudaErrorInsufficientDriver, "This build of Tigon uses CUDA ", CUDART_VERSION / 1000,
          ", which needs a newer NVIDIA driver (580 or later for CUDA 13). Update the driver, or install "
          "Tigon again with CUDACXX set to the nvcc of a toolkit that the driver supports.");
  check(status);
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  require(major >= 8, "GPU ", index, " has compute capability ", major,
          ".x. Tigon needs 8.0 (A100) or later.");
  const int architecture = 10 * major + attribute(cudaDevAttrComputeCapabilityMinor, index);
  require(has_code_for(architecture, kBuiltArchitectures), "This Tigon was built for other GPUs than GPU ",
          index, ", which is sm_", architecture, ". Install it again on this machine, or with ", architecture,
          " in TIGON_CUDA_ARCHITECTURES.");
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  const int multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index);
  const int sm_margin = std::clamp(sm_margin_setting().load(), 0, multiprocessors / 2);
  return {.stream = stream,
          .multiprocessors = multiprocessors - sm_margin,
          .architecture = architecture,
          .capabilities = allowed_by_environment(capabilities_of(architecture, shared_bytes)),
          .sm_margin = sm_margin};
}

}  // namespace tigon
