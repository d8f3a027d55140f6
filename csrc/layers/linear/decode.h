// The projections of a decode step, on the decode GEMM. Each result is absent if other kernels suit the
// operands better.
#pragma once

#include "layers/block.h"
#include "layers/norm.h"

namespace tigon {

inline bool may_decode(const LayerCall& layer, const Saved& saved) {
  return layer.call.mode() == ExecutionMode::decoding && layer.call.gpu() != nullptr &&
         layer.dtype == DType::bf16 && !saved.is_wanted();
}

// Returns x's projection plus the optional residual. It checks `may_decode` itself.
Array decode_linear(const LayerCall& layer, const LinearParameters& parameters, const Array& x,
                    const Array& residual, const Saved& saved);
// Returns the projection of x's norm, or with `swiglu` its activation.
Array decode_norm_linear(const Call& call, const LinearParameters& parameters, const Array& x,
                         const Norm& norm, double eps, bool swiglu);

}  // namespace tigon
