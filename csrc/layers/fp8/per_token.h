// A dense projection with per-token scales on torch's scaled GEMM. Columnwise data is a plain transpose.
#pragma once

#include "layers/fp8/operands.h"

namespace tigon {

// Returns the forward or dgrad GEMM in bf16. torch calls this rowwise scaling, and wants a scale for each of
// the weight's rows too.
Array rowwise_gemm(const Call& call, const Fp8Operand& a, Fp8Weights& weights, bool is_dgrad);

// sink (+)= the wgrad GEMM, which reads the gradient's columns from `first_col` on. The gradient is
// prescaled, so one scale serves the whole GEMM.
void tensorwise_wgrad(const Call& call, const Fp8Operand& grad_y, const Fp8Operand& x, int64_t first_col,
                      const Sink& sink);

}  // namespace tigon
