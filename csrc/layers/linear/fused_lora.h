// LoRA for a dense projection, on the kernels of kernels/lora/lora.h. They read A and B where they are
// stored, apply dropout in registers, and write gradients straight to the sinks.
#pragma once

#include "kernels/lora/lora.h"
#include "layers/linear/gemm.h"
#include "layers/linear/segments.h"

namespace tigon {

// An RMSNorm's output, x * rstd * (offset + weight), as its factors. Without a weight it is x itself.
struct ScaledInput {
  Array x;
  const RowMoments* moments = nullptr;
  Array weight;
  float offset = 0.0F;
};

// Gradients of A that are still to be computed. Nothing in a backward pass waits for them, so they share
// launches, and fill the SMs that a dgrad GEMM leaves idle in its last wave.
class LoraWgradQueue {
 public:
  explicit LoraWgradQueue(const Call& call) : call_(call) {}

  // The input must not change until the queue is flushed.
  void push(std::vector<LoraAdapter> adapters, const ScaledInput& input, const Array& grad_h);
  // Computes what is queued. `overlaps` is that of LoraDownWgrads.
  void flush(bool overlaps = false);

 private:
  struct Entry {
    std::vector<LoraAdapter> adapters;
    ScaledInput input;
    Array grad_h;
  };

  const Call& call_;
  std::vector<Entry> entries_;
};

class FusedLora {
 public:
  // Returns whether there is an adapter, and the kernels take these segments with inputs of `dtype`.
  static bool supports(const Call& call, std::span<const Segment> segments, DType dtype);

  // The segments must outlive this object.
  FusedLora(const Call& call, std::span<const Segment> segments);

  // Each returns the low-rank activations or their gradient, and computes them if they are not there yet.
  const Array& activations(const Array& x);
  const Array& grad_activations(const Array& grad_y);
  // Returns the adapters, with the sinks that their segments have by now.
  std::vector<LoraAdapter> adapters() const;

  // Each returns a term with one factor for all segments, for a GEMM that cannot read the adapters in place.
  LoraTerm forward_term(const Array& x) const;
  LoraTerm backward_term(const Array& grad_y);

  // Writes the term, the bias and the optional residual to the columns of y that have an adapter.
  void write_term(const Array& activations, const Array& residual, const Array& y) const;
  // Fills in the op's adapters and grad_h, and runs it.
  void input_gradient(const Array& grad_y, LoraDownDgrad op);

  // With the forward pass's low-rank activations, one pass over grad_y also gives B's gradient.
  void restore(const Array& activations) { activations_ = activations; }
  // Computes B's gradient, and queues A's. An input with a weight needs the restored activations, and must be
  // given before anything else reads grad_y.
  void parameter_gradients(const Array& grad_y, const ScaledInput& input, LoraWgradQueue& queue);

 private:
  // Returns the low-rank activations.
  Array read_x(const Array& x, std::span<const ScaledSum> copies) const;
  // Computes whatever is still missing of grad_h, if it is needed, and of B's gradient, if that is possible.
  void read_grad_y(const Array& grad_y, bool needs_grad_h, std::span<const ScaledSum> copies = {},
                   const RowMoments* moments = nullptr);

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
  Array grad_activations_times_rstd_;
  bool has_grad_b_ = false;
};

}  // namespace tigon
