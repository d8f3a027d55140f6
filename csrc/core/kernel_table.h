// The table of which kernels each operator runs on a GPU. Operators that are not listed have one kernel for
// every GPU. Operands that the chosen kernels do not support, such as fp32 ones, fall back to a more general
// kernel.
#pragma once

#include "core/backend.h"

namespace tigon {

// Blackwell has clusters too. They stay off there, so that it runs exactly the code that an H100 can test.
constexpr Capabilities capabilities_of(int architecture, int shared_bytes) {
  return {.shared_bytes = shared_bytes,
          .fp8 = architecture >= 89,
          .mxfp8 = architecture >= 100,
          .library = architecture == 90 || architecture / 10 == 10,
          .clusters = architecture == 90,
          .sm90a = architecture == 90};
}

// Returns the capabilities that remain under TIGON_KERNELS=library: enough for our portable kernels, and for
// whatever torch offers on this GPU.
constexpr Capabilities library_only(const Capabilities& has) {
  return {.shared_bytes = kPortableCapabilities.shared_bytes,
          .fp8 = has.fp8,
          .mxfp8 = has.mxfp8,
          .library = has.library};
}

enum class Operator {
  attention,
  dense_gemm,
  grouped_gemm,
  fp8_gemm,
  fp8_grouped_gemm,
  mxfp8_gemm,
  mxfp8_grouped_gemm,
  delta_rule
};

enum class Kernels {
  sm90,      // ours, in sm90/
  sm80,      // ours, in sm80/
  torch,     // the library kernels that torch ships
  cudnn,     // cuDNN, from the copy that torch has loaded
  emulated,  // FP8 data is dequantized for bf16 GEMMs
};

struct KernelChoice {
  Operator op;
  Kernels kernels;
  Capabilities needs;
};

constexpr Capabilities kSm90Needs{.shared_bytes = 227 * 1024, .clusters = true, .sm90a = true};

// An operator takes the first of its rows whose needs are met. Its last row runs on every supported GPU.
constexpr KernelChoice kKernelTable[] = {
    {Operator::attention, Kernels::sm90, kSm90Needs},
    {Operator::attention, Kernels::cudnn, {.library = true}},
    {Operator::attention, Kernels::sm80, kPortableCapabilities},
    {Operator::dense_gemm, Kernels::sm90, kSm90Needs},
    {Operator::dense_gemm, Kernels::torch, {}},
    {Operator::grouped_gemm, Kernels::sm90, kSm90Needs},
    {Operator::grouped_gemm, Kernels::torch, {.library = true}},
    {Operator::grouped_gemm, Kernels::sm80, kPortableCapabilities},
    {Operator::fp8_gemm, Kernels::sm90, kSm90Needs},
    {Operator::fp8_gemm, Kernels::torch, {.fp8 = true}},
    {Operator::fp8_gemm, Kernels::emulated, {}},
    // torch's scaled grouped GEMM takes per-token scales only on Hopper, and MXFP8 only on sm_100 and sm_103.
    {Operator::fp8_grouped_gemm, Kernels::sm90, kSm90Needs},
    {Operator::fp8_grouped_gemm, Kernels::emulated, {}},
    {Operator::mxfp8_gemm, Kernels::torch, {.mxfp8 = true}},
    {Operator::mxfp8_gemm, Kernels::emulated, {}},
    {Operator::mxfp8_grouped_gemm, Kernels::torch, {.mxfp8 = true, .library = true}},
    {Operator::mxfp8_grouped_gemm, Kernels::emulated, {}},
    {Operator::delta_rule, Kernels::sm90, kSm90Needs},
    {Operator::delta_rule, Kernels::sm80, kPortableCapabilities},
};

constexpr bool meets(const Capabilities& has, const Capabilities& needs) {
  return has.shared_bytes >= needs.shared_bytes && has.fp8 >= needs.fp8 && has.mxfp8 >= needs.mxfp8 &&
         has.library >= needs.library && has.clusters >= needs.clusters && has.sm90a >= needs.sm90a;
}

// If no row's needs are met, this returns the last row's kernels, whose launch then reports what is missing.
constexpr Kernels kernels_for(Operator op, const Gpu& gpu) {
  Kernels chosen{};
  for (const KernelChoice& row : kKernelTable) {
    if (row.op != op) continue;
    chosen = row.kernels;
    if (meets(gpu.capabilities, row.needs)) break;
  }
  return chosen;
}

constexpr bool runs_sm90(Operator op, const Gpu& gpu) { return kernels_for(op, gpu) == Kernels::sm90; }

}  // namespace tigon
