// The operators that describe the library itself. Every other file here defines its own operators.
#include <string>

#include "core/kernel_table.h"
#include "kernels/attention/cudnn/plan.h"
#include "layers/call.h"

namespace tigon {
namespace {

bool has_cuda() {
#ifdef TIGON_WITH_CUDA
  return true;
#else
  return false;
#endif
}

int64_t cudnn_plan_count() {
#ifdef TIGON_WITH_CUDA
  return CudnnPlan::count();
#else
  return 0;
#endif
}

std::string kernel_path(const Tensor& probe) {
  const Call call("kernel_path", probe);
  if (call.gpu() == nullptr) return "cpu";
  if (meets(call.gpu()->capabilities, kSm90Needs)) return "hopper";
  return call.gpu()->capabilities.library ? "library" : "portable";
}

}  // namespace

STABLE_TORCH_LIBRARY(tigon, library) {
  define<has_cuda>(library, "has_cuda() -> bool");
  define<cudnn_plan_count>(library, "cudnn_plan_count() -> int");
  define<kernel_path>(library, "kernel_path(Tensor probe) -> str");
}

}  // namespace tigon
