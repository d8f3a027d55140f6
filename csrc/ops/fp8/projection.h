// A projection, or one projection of every expert, whose three GEMMs run in FP8. Adapters and biases stay in
// their own precision. On devices other than Hopper, the FP8 data is dequantised for the ordinary GEMMs.
#pragma once

#include "kernels/gemm/fp8.h"
#include "ops/fp8/operands.h"
#include "ops/linear/lora.h"

namespace tigon {

class Fp8Projection {
 public:
  Fp8Projection(const Call& call, std::vector<Segment> segments, const Groups& groups, DType dtype,
                const OptionalTensor& copy);
  Fp8Projection(const Fp8Projection&) = delete;

  int64_t width() const { return width_; }
  int64_t in_features() const { return segments_.front().weight.cols; }
  // Adapters need the input's unquantised values, in both passes.
  bool has_adapters() const { return lora_.present(); }
  // Whether the GEMMs can gather an operand's rows by index.
  bool can_gather_rows() const;

  void take_sinks(Sinks& sinks);
  bool trains_weights() const;

  // The forward and dgrad methods take an operand that has its rowwise FP8 data.
  Array forward(const Fp8Operand& x, const Array& residual = {});
  // Returns the activation's input, which may be absent unless `saves_input` is set, and the activation's
  // output.
  std::pair<Array, Fp8Operand> forward_with_activation(Activation kind, const Fp8Operand& x,
                                                       bool saves_input);
  Array dgrad(const Fp8Operand& grad_y);
  // Runs the dgrad GEMM on rows that may be gathered, and returns the result with its row amaxes.
  Fp8Operand dgrad_with_amaxes(const Fp8Operand& grad_y);

  struct ActivationGradient {
    Fp8Operand gradient;
    Array activated;  // activation(x), recomputed only if there are adapters
  };
  // Returns x's gradient, for a projection whose input was activation(x).
  ActivationGradient dgrad_through_activation(Activation kind, const Array& x, const Fp8Operand& grad_y);

  // Writes the gradients of every parameter but the weights to their sinks.
  void adapter_and_bias_gradients(const Fp8Operand& grad_y, const Fp8Operand& x);
  // Runs the wgrad GEMMs of a dense projection, which has one group.
  void wgrad(const Fp8Operand& grad_y, const Fp8Operand& x);

 private:
  // Whether an activation of this kind and width can run in the GEMMs' epilogues.
  bool fuses(Activation kind, int64_t activated_width) const;
  void gemm(const Fp8Operand& a, Fp8Gemm op, const LoraTerm& lora, const Array& out);
  Fp8Operand empty_with_zero_amaxes(int64_t rows, int64_t cols) const;

  const Call& call_;
  std::vector<Segment> segments_;
  Groups groups_;
  DType dtype_;
  Fp8Weights weights_;
  Lora lora_;
  int64_t width_;
};

// sink (+)= the sum of the terms' wgrad GEMMs, which read their gradients' columns from `first_col` on.
void sum_fp8_wgrads(const Call& call, std::span<const Fp8WgradTerm> terms, int64_t gradient_cols,
                    int64_t first_col, Groups groups, Sink sink);

}  // namespace tigon
