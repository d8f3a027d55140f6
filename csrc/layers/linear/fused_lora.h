// LoRA for a dense projection, on the kernels of kernels/lora/lora.h. They read A and B where they are
// stored, apply dropout in registers, and write gradients straight to the sinks.
#pragma once

#include "kernels/lora/lora.h"
#include "layers/linear/gemm.h"
#include "layers/linear/segments.h"

namespace tigon {

class FusedLora {
 public:
  // Returns whether there is an adapter, and the kernels take these segments with inputs of `dtype`.
  static bool supports(const Call& call, std::span<const Segment> segments, DType dtype);

  // The segments must outlive this object.
  FusedLora(const Call& call, std::span<const Segment> segments);

  // Each returns a term for a GEMM that adds it itself. Only such a GEMM needs one factor for all segments.
  LoraTerm forward_term(const Array& x, bool needs_factor) const;
  LoraTerm backward_term(const Array& grad_y, bool needs_factor);

  // Writes the term, the bias and the optional residual to the columns of y that have an adapter.
  void write_term(const Array& activations, const Array& residual, const Array& y) const;
  // Fills in the op's adapters and grad_h, and runs it.
  void input_gradient(const Array& grad_y, LoraDownDgrad op);

  // With the forward pass's low-rank activations, one pass over grad_y also gives B's gradient.
  void restore(const Array& activations) { activations_ = activations; }
  void parameter_gradients(const Array& grad_y, const Array& x);

 private:
  // Returns the adapters, with the sinks that their segments have by now.
  std::vector<LoraAdapter> adapters() const;
  // Computes whatever is still missing of grad_h, if it is needed, and of B's gradient, if that is possible.
  void read_grad_y(const Array& grad_y, bool needs_grad_h, std::span<const ScaledSum> copies = {});

  struct Part {
    const Segment* segment;
    Array a;  // in bf16
    Array b;
    int64_t first_rank;
  };

  const Call& call_;
  std::span<const Segment> segments_;
  std::vector<Part> parts_;
  int64_t ranks_ = 0;
  Array activations_;
  Array grad_activations_;
  bool has_grad_b_ = false;
};

}  // namespace tigon
