// An MXFP8 projection's activations and gradients, and their GEMMs.
#pragma once

#include "layers/fp8/operands.h"

namespace tigon {

// The rows that all those operands share. The experts' ragged groups are cut into tiles once.
class MxRows {
 public:
  MxRows(const Call& call, const Groups& groups, int64_t count);

  MxLayout layout(int64_t cols) const;
  // Computes the layouts that are requested and still absent.
  void cast(Fp8Operand& operand, bool needs_rowwise, bool needs_columnwise) const;
  Array dequantized(const Fp8Data& buffer, bool is_columnwise, int64_t cols) const;

  // Returns the forward or dgrad GEMM in bf16, from torch.
  Array scaled_gemm(const Fp8Operand& a, Fp8Weights& weights, bool is_dgrad) const;
  // sink (+)= the wgrad GEMM, which reads the gradient's columns from `first_col` on.
  void wgrad(Kernels kernels, const Fp8Operand& grad_y, const Fp8Operand& x, int64_t first_col,
             const Sink& sink) const;

 private:
  bool is_ragged() const { return groups_.offsets != nullptr; }

  const Call& call_;
  Groups groups_;
  int64_t count_;
  // These are the results of TileGroups.
  Values<uint8_t> tiles_;
  Values<int32_t> ends_;
  Values<int32_t> padded_ends_;
};

}  // namespace tigon
