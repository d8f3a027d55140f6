// LoRA for the segments of one GEMM: y += scale * (dropout(x) A^T) B^T, computed as low-rank GEMMs.
//
// The A matrices are stacked and the scaled B matrices are laid out block-diagonally, so all segments
// together add one LoRA term to the main GEMM, in either direction. This form takes any device, dtype, rank
// and grouping. A dense projection that FusedLora supports is handed to that instead.
#pragma once

#include <span>

#include "kernels/rearrange/rearrange.h"
#include "layers/linear/fused_lora.h"

namespace tigon {

class Lora {
 public:
  // The segments must outlive this object. If none of them has an adapter, it does nothing.
  Lora(const Call& call, std::span<const Segment> segments, const Groups& groups, DType dtype);

  bool present() const { return !parts_.empty(); }
  // In the backward pass the dropout mask lies between the two GEMMs. So with dropout, x cannot be gathered
  // through an index, and the adapters' share of its gradient takes a separate pass.
  bool has_dropout() const { return has_dropout_; }
  // Returns the fused form if it is in use. It offers more to a GEMM that cannot add a term itself.
  FusedLora* fused() { return fused_ ? &*fused_ : nullptr; }

  LoraTerm forward_term(const GatheredRows& x) const;
  // Takes the activations of that term, if they were saved. Otherwise the backward pass recomputes them.
  void restore(const OptionalTensor& activations, int64_t rows);
  // Returns the term for the dgrad GEMM, or none with dropout. Always call add_dropout_dgrad after it.
  LoraTerm backward_term(const GatheredRows& grad_y);
  void add_dropout_dgrad(const GatheredRows& grad_y, const Array& grad_x);
  void parameter_gradients(const GatheredRows& grad_y, const GatheredRows& x);

 private:
  struct Part {
    const Segment* segment;
    int64_t first_rank;
    int64_t ranks;  // the adapter's rank, rounded up for alignment

    const Adapter& adapter() const { return segment->adapter; }
  };

  // Returns whether A can be used as it is stored, without packing.
  bool is_unpacked() const { return parts_.size() == 1 && ranks_ == parts_[0].adapter().rank; }
  BatchedMatrix packed_a(const Part& part, const Array& packed) const;
  BatchedMatrix packed_b(const Part& part, const Array& packed) const;
  Array rows_of(const Part& part, const Array& packed) const;
  Array apply_dropout(const Part& part, const Array& x) const;
  const Array& low_rank_gradient(const GatheredRows& grad_y);

  const Call& call_;
  Groups groups_;
  std::vector<Part> parts_;
  int64_t ranks_ = 0;  // R
  int64_t width_ = 0;  // N
  bool has_dropout_ = false;
  Array a_;  // [G * R, K]
  Array b_;  // [G * N, R]
  Array low_rank_;
  Array grad_low_rank_;
  std::optional<FusedLora> fused_;
};

}  // namespace tigon
