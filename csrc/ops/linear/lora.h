// LoRA for the segments of one product: y += scale * (dropout(x) A^T) B^T, as thin products.
//
// The As are stacked, and the scaled Bs lie along a diagonal, so that all segments together add one shallow
// term to the main product, in either direction. Nothing is kept from the forward pass.
#pragma once

#include <span>

#include "kernels/rearrange/rearrange.h"
#include "ops/linear/gemm.h"
#include "ops/linear/segments.h"

namespace tigon {

class Lora {
 public:
  // The segments must outlive it. With no adapter among them, it does nothing.
  Lora(const Call& call, std::span<const Segment> segments, const Groups& groups, DType dtype);

  bool present() const { return !parts_.empty(); }
  // A dropout's mask lies between the two products, so then x cannot be picked by index, and its gradient
  // takes a pass of its own.
  bool drops() const { return drops_; }

  LoraTerm forward_term(const GatheredRows& x) const;
  // Absent if it drops. Call add_dropped_gradient after the product in either case.
  LoraTerm backward_term(const GatheredRows& grad_y);
  void add_dropped_gradient(const GatheredRows& grad_y, const Array& grad_x);
  void parameter_gradients(const GatheredRows& grad_y, const GatheredRows& x);

 private:
  struct Part {
    const Segment* segment;
    int64_t first_rank;
    int64_t ranks;  // rounded up for alignment

    const Adapter& adapter() const { return segment->adapter; }
  };

  // Whether A serves as it is stored.
  bool is_unpacked() const { return parts_.size() == 1 && ranks_ == parts_[0].adapter().rank; }
  Stack place_of_a(const Part& part, const Array& packed) const;
  Stack place_of_b(const Part& part, const Array& packed) const;
  Array rows_of(const Part& part, const Array& packed) const;
  Array dropped(const Part& part, const Array& x) const;
  const Array& thin_gradient(const GatheredRows& grad_y);

  const Call& call_;
  Groups groups_;
  std::vector<Part> parts_;
  int64_t ranks_ = 0;  // R
  int64_t width_ = 0;  // N
  bool drops_ = false;
  Array a_;  // [G * R, K]
  Array b_;  // [G * N, R]
  Array grad_thin_;
};

}  // namespace tigon
