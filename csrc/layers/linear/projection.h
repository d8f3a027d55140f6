#pragma once

#include <utility>

#include "layers/linear/epilogue.h"
#include "layers/linear/lora.h"

namespace tigon {

Activation activation_named(const Call& call, const std::string& name);
int64_t activated_width(const Call& call, Activation kind, int64_t width);
Array activate(const Call& call, Activation kind, const Array& x);

// An activation's input and output. In the backward pass, `input` holds the input's gradient.
struct ActivationPair {
  Array input;
  Array output;
};

// Computes y = x W^T + bias + LoRA, where W is made of segments that need not be contiguous, such as q, k and
// v.
class Projection {
 public:
  // The projection takes inputs of `dtype` that are `in_features` wide.
  Projection(const Call& call, const SegmentList& list, int64_t in_features, DType dtype);
  Projection(const Projection&) = delete;

  int64_t width() const { return width_; }
  bool has_adapters() const { return lora_.present(); }
  // Takes a sink for each parameter. The gradients of LoRA's A may be left in the queue, and those of earlier
  // projections taken from it.
  void take_sinks(Sinks& sinks, LoraWgradQueue& queue);
  bool has_fused_lora() { return lora_.fused() != nullptr; }

  // Offers an epilogue to the next `forward` or `input_gradient`. Afterwards, `accepted` returns it if it
  // ran.
  void offer(std::optional<Epilogue> epilogue) { offered_ = std::move(epilogue); }
  std::optional<Epilogue> accepted() { return std::exchange(accepted_, std::nullopt); }

  // Returns y, or if there is a residual, y + residual in the residual's dtype.
  Array forward(const Array& x, const Array& residual = {});
  // Applies an activation to y. Returns the activation's output, and y too if `saves_input` is set.
  ActivationPair forward_and_activate(Activation kind, const Array& x, bool saves_input);
  // Returns LoRA's low-rank activations from the forward pass, which are absent if there is no adapter.
  const Array& low_rank() const { return low_rank_; }

  // Takes those activations back, if they were saved.
  void restore(const OptionalTensor& low_rank, int64_t rows) { lora_.restore(low_rank, rows); }
  Array input_gradient(const Array& grad_y);
  // Computes grad_x (+)= grad_y W, without the adapters' share.
  void segment_dgrads(const Array& grad_y, const Array& grad_x, bool accumulate) const;
  // For a projection whose input was activation(x), returns the gradient of x. If `needs_output` is set, it
  // also returns activation(x), recomputed.
  ActivationPair dgrad_through_activation(Activation kind, const Array& x, const Array& grad_y,
                                          bool needs_output);
  // Only the fused LoRA of frozen weights takes an input with scales.
  void parameter_gradients(const Array& grad_y, const ScaledInput& input);

 private:
  // The fused LoRA's terms have no factor, because every kernel that adds them reads the adapters in place.
  LoraTerm forward_term(const Array& x);
  LoraTerm backward_term(const Array& grad_y);
  // The fused GEMM applies dropout's masks only to the terms of the fused LoRA.
  bool has_whole_dgrad_term() { return lora_.fused() != nullptr || !lora_.has_dropout(); }
  Array forward(const Array& x, const LoraTerm& lora, const Array& residual);
  // Computes grad_x = grad_y W + `lora`, and returns whether it ran.
  bool fused_dgrad(const Array& grad_y, const LoraTerm& lora, const Array& grad_x);
  // Fills in the weights and runs the fused GEMM, unless separate kernels would be better. Returns whether it
  // ran.
  bool run_fused(FusedGemm op);
  // Does the same with the offered epilogue, if there is one.
  bool run_with_epilogue(FusedGemm op);

  const Call& call_;
  std::vector<Segment> segments_;
  Lora lora_;
  int64_t in_features_;
  int64_t width_;
  Array low_rank_;
  std::optional<Epilogue> offered_;
  std::optional<Epilogue> accepted_;
  LoraWgradQueue* queue_ = nullptr;
};

}  // namespace tigon
