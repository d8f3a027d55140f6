#pragma once

#include "ops/linear/lora.h"

namespace tigon {

Activation activation_named(const Call& call, const std::string& name);
int64_t activated_width(const Call& call, Activation kind, int64_t width);
Array activate(const Call& call, Activation kind, const Array& x);

// The two sides of an activation.
struct AroundActivation {
  Array input;
  Array output;
};

// y = x W^T + bias + adapters, where W is segments that need not be adjacent, such as q, k and v.
class Projection {
 public:
  // For inputs `depth` wide, of that dtype.
  Projection(const Call& call, const SegmentList& list, int64_t depth, DType dtype);
  Projection(const Projection&) = delete;

  int64_t width() const { return width_; }
  // Takes a sink for each parameter, and says whether any of their gradients needs the input.
  bool take_sinks(Sinks& sinks);

  // With a residual, the result is their sum, in the residual's dtype.
  Array forward(const Array& x, const Array& residual = {}) const;
  // The result as an activation's input, which may be absent unless it is kept, and its output.
  AroundActivation forward_into(Activation kind, const Array& x, bool keeps_input) const;
  Array input_gradient(const Array& grad_y);
  // Where the projection took activation(x): x's gradient, and that output again if it is needed.
  AroundActivation gradient_through(Activation kind, const Array& x, const Array& grad_y, bool needs_output);
  void parameter_gradients(const Array& grad_y, const Array& x);

 private:
  Array forward(const Array& x, const LoraTerm& lora, const Array& residual) const;
  // Fills in the weights and runs the product, unless separate kernels would serve better.
  bool run_fused(FusedGemm op) const;

  const Call& call_;
  std::vector<Segment> segments_;
  Lora lora_;
  int64_t depth_;
  int64_t width_;
};

}  // namespace tigon
