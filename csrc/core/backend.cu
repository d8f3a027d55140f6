#include <cstdlib>
#include <string_view>

#include "core/error.h"
#include "core/launch.cuh"

namespace tigon {
namespace {

bool portable_requested() {
  const char* variable = std::getenv("TIGON_KERNELS");
  const std::string_view choice = variable == nullptr ? "" : variable;
  require(choice.empty() || choice == "auto" || choice == "portable", "TIGON_KERNELS is '", choice,
          "'. Set it to auto or portable.");
  return choice == "portable";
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
          ", which needs a newer NVIDIA driver (580 or later for CUDA 13). Update the driver, or build Tigon "
          "with the CUDA toolkit that matches it.");
  check(status);
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  require(major >= 8, "GPU ", index, " has compute capability ", major,
          ".x. Tigon needs 8.0 (A100) or later.");
  constexpr int kLeastSharedBytes = 99 * 1024;  // of the GPUs that the portable path serves
  return {.stream = stream,
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index),
          .shared_bytes = portable_requested() ? kLeastSharedBytes
                                               : attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
          .hopper = !portable_requested() && major == 9};
}

}  // namespace tigon
