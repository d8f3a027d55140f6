// How an FP8 projection scales its operands, and which kernels multiply them.
#pragma once

#include "core/kernel_table.h"
#include "layers/call.h"

namespace tigon {

struct Fp8Recipe {
  // MXFP8 has a scale for each 32 values (kernels/mxfp8). The other recipe has one for each token and each
  // weight matrix (kernels/fp8).
  bool is_mx = false;
  Kernels kernels = Kernels::emulated;

  // `name` is "fp8" or "mxfp8". The experts' GEMMs are grouped.
  static Fp8Recipe named(const Call& call, const std::string& name, bool is_grouped);

  // Whether columnwise data with per-token scales is a plain transpose, and not FP8 tiles.
  bool is_plain_transpose() const { return !is_mx && kernels == Kernels::torch; }
};

}  // namespace tigon
