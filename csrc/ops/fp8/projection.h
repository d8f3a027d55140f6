// A projection, or a bank of experts, whose three products run in FP8. Adapters and biases stay as they are.
// Off Hopper, the codes are expanded again for the ordinary products.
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
  int64_t depth() const { return segments_.front().weight.cols; }
  // They need the input's values, in both passes.
  bool has_adapters() const { return lora_.present(); }
  // Whether an operand's rows may be picked by index.
  bool picks_rows() const;

  void take_sinks(Sinks& sinks);
  bool trains_weights() const;

  // Each of these takes an operand whose rows are encoded.
  Array forward(const Fp8Operand& x, const Array& residual = {});
  // Returns the activation's input, which may be absent unless it is kept, and its output.
  std::pair<Array, Fp8Operand> forward_into(Activation kind, const Fp8Operand& x, bool keeps_input);
  Array input_gradient(const Fp8Operand& grad_y);
  // The same for rows that may be picked, with its peaks.
  Fp8Operand routed_gradient(const Fp8Operand& grad_y);

  struct Through {
    Fp8Operand gradient;
    Array activated;  // if there are adapters
  };
  // Where the projection took activation(x): x's gradient.
  Through gradient_through(Activation kind, const Array& x, const Fp8Operand& grad_y);

  // Of all but the weights.
  void small_gradients(const Fp8Operand& grad_y, const Fp8Operand& x);
  // For one group.
  void weight_gradients(const Fp8Operand& grad_y, const Fp8Operand& x);

 private:
  // Whether that activation, so wide, runs on the products' tiles.
  bool fuses(Activation kind, int64_t activated_width) const;
  void gemm(const Fp8Operand& a, Fp8Gemm op, const LoraTerm& lora, const Array& out);
  Fp8Operand awaiting_peaks(int64_t rows, int64_t cols) const;

  const Call& call_;
  std::vector<Segment> segments_;
  Groups groups_;
  DType dtype_;
  Fp8Weights weights_;
  Lora lora_;
  int64_t width_;
};

// sink (+)= the sum of the terms' products, over the columns of their gradients from `first_col` on.
void sum_fp8_wgrads(const Call& call, std::span<const Fp8WgradTerm> terms, int64_t gradient_cols,
                    int64_t first_col, Groups groups, Sink sink);

}  // namespace tigon
