// A dense projection in whichever precision its parameters name. Blocks use this class alone, and so are
// written once for every precision.
#pragma once

#include "core/kernel_table.h"
#include "layers/block.h"
#include "layers/fp8/projection.h"
#include "layers/linear/projection.h"

namespace tigon {

// A GEMM's input or its output's gradient. Outside FP8, only `values` is used.
using Operand = Fp8Operand;

class Linear {
 public:
  // The projection takes inputs of `dtype`. With kAnySize, their width is that of the weights.
  Linear(const Call& call, const LinearParameters& parameters, int64_t in_features, DType dtype);

  int64_t width() const { return fp8_ ? fp8_->width() : plain_->width(); }
  bool is_fp8() const { return fp8_.has_value(); }
  // Whether the input needs per-token FP8 scales, which the kernel that computes it can apply.
  bool reads_per_token_fp8() const { return fp8_ && !fp8_->is_mx(); }
  // Whether the forward pass reads the input's unquantised values, and whether `parameter_gradients` does.
  bool reads_values() const { return !reads_per_token_fp8() || fp8_->has_adapters(); }
  bool gradients_read_values() const;
  // Whether `parameter_gradients` can take them as an RMSNorm's factors. It then comes before
  // `input_gradient`.
  bool takes_scaled_input() { return !trains_weights_ && plain_ && plain_->has_fused_lora(); }

  // Offers what make() returns, an optional Epilogue, to the next `forward` or `input_gradient`. Afterwards,
  // `accepted` returns it if it ran. Only Hopper's bf16 GEMM has such epilogues.
  template <class Make>
  void offer(const Call& call, const Make& make) {
    if (plain_ && call.gpu() != nullptr && runs_sm90(Operator::dense_gemm, *call.gpu()))
      plain_->offer(make());
  }
  std::optional<Epilogue> accepted() { return plain_ ? plain_->accepted() : std::nullopt; }

  // Each of these three pushes what the projection itself saves: LoRA's low-rank activations, or in FP8 the
  // input of trained weights.
  Array forward(Operand& x, const Array& residual, Saved& saved);
  // Returns the activation's input, if anything is saved, and its output.
  std::pair<Array, Operand> forward_and_activate(Activation kind, Operand& x, Saved& saved);
  void save_without_output(Operand& x, Saved& saved);

  // A backward pass begins with these two.
  void take_sinks(Sinks& sinks, LoraWgradQueue& queue);
  void restore(Saved& saved, int64_t rows);

  Array input_gradient(Operand& grad_y);
  void add_input_gradient(Operand& grad_y, const Array& sum);
  // For a projection whose input was activation(x), returns x's gradient. It also returns activation(x) if
  // `parameter_gradients` reads that, which it recomputes unless it is given as `saved_output`.
  std::pair<Operand, Array> dgrad_through_activation(Activation kind, const Array& x,
                                                     const Array& saved_output, Operand& grad_y);
  void parameter_gradients(Operand& grad_y, const ScaledInput& x);

 private:
  void cast_input(Operand& x, bool needs_output, const Saved& saved);
  void cast_gradient(Operand& grad_y, bool needs_dgrad);
  void save(const Operand& x, Saved& saved) const;

  const Call& call_;
  bool trains_weights_;
  bool trains_adapters_;
  // One of these runs the GEMMs.
  std::optional<Projection> plain_;
  std::optional<Fp8Projection> fp8_;
  Operand fp8_input_;  // as the forward pass saved it
};

}  // namespace tigon
