// Stable-ABI functions that only CUDA builds of torch have. They are looked up at first use, so that one
// library loads under either build.
#pragma once

#include <dlfcn.h>

#include "core/error.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>

// NOLINTNEXTLINE(readability-redundant-declaration): torch declares it only for its own CUDA builds.
extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace tigon {

inline void* torch_cuda_symbol(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  require(symbol != nullptr, "This build of torch lacks ", name,
          ". Install a CUDA build of torch 2.10 or later.");
  return symbol;
}

}  // namespace tigon

#define TIGON_TORCH_CUDA(function)                                                                     \
  ([] {                                                                                                \
    static auto* found = reinterpret_cast<decltype(&(function))>(tigon::torch_cuda_symbol(#function)); \
    return found;                                                                                      \
  }())
