// A projection, or one projection of every expert, whose three GEMMs run in FP8. Adapters and biases stay in
// their own precision. Its recipe decides how operands are cast, and whether the GEMMs are Hopper's kernels,
// torch's scaled ones, or ordinary ones on dequantised data.
#pragma once

#include "kernels/fp8_swiglu/fp8_swiglu.h"
#include "kernels/gemm/fp8.h"
#include "layers/fp8/mxfp8.h"
#include "layers/linear/lora.h"

namespace tigon {

class Fp8Projection {
 public:
  Fp8Projection(const Call& call, const std::string& recipe, std::vector<Segment> segments,
                const Groups& groups, DType dtype, const OptionalTensor& copy);
  Fp8Projection(const Fp8Projection&) = delete;

  bool is_mx() const { return recipe_.is_mx; }
  int64_t width() const { return width_; }
  int64_t in_features() const { return segments_.front().weight.cols; }
  // Adapters need the input's unquantised values, in both passes.
  bool has_adapters() const { return lora_.present(); }
  // Whether the GEMMs can gather an operand's rows by index.
  bool can_gather_rows() const;

  void take_sinks(Sinks& sinks);
  bool trains_weights() const;

  // Computes the layouts of an input or a gradient that are requested and still absent. A gradient passes the
  // `input` of its GEMM, whose per-token scales go into its columnwise data.
  void cast(Fp8Operand& operand, bool needs_rowwise, bool needs_columnwise,
            const Fp8Operand* input = nullptr);
  // Rebuilds an input of `count` rows from what the forward pass saved. The tensors are absent or empty if
  // it saved nothing.
  Fp8Operand saved_input(const OptionalTensor& columnwise, const OptionalTensor& amaxes, int64_t count);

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
  // Runs the wgrad GEMMs.
  void wgrad(const Fp8Operand& grad_y, const Fp8Operand& x);

 private:
  // Whether an activation of this kind and width can run in the GEMMs' epilogues.
  bool fuses(Activation kind, int64_t activated_width) const;
  // Whether an activation that is not fused can at least record its rows' amaxes.
  bool records_amaxes(Activation kind) const;
  Fp8Operand swiglu_with_amaxes(SwigluWithAmax op, int64_t cols) const;
  // Only the sm90 kernels take a residual.
  Array gemm(const Fp8Operand& a, bool is_dgrad, const LoraTerm& lora, const Array& residual = {});
  void sm90_gemm(const Fp8Operand& a, Fp8Gemm op, const LoraTerm& lora, const Array& out);
  Array torch_gemm(const Fp8Operand& a, bool is_dgrad, const LoraTerm& lora);
  const MxRows& mx_rows(int64_t count);
  Fp8Operand empty_with_zero_amaxes(int64_t rows, int64_t cols) const;

  const Call& call_;
  Fp8Recipe recipe_;
  std::vector<Segment> segments_;
  Groups groups_;
  DType dtype_;
  Fp8Weights weights_;
  Lora lora_;
  int64_t width_;
  std::optional<MxRows> mx_rows_;
};

// sink (+)= the sum of the terms' wgrad GEMMs, which read their gradients' columns from `first_col` on.
void sum_fp8_wgrads(const Call& call, std::span<const Fp8WgradTerm> terms, int64_t gradient_cols,
                    int64_t first_col, Groups groups, Sink sink);

}  // namespace tigon
