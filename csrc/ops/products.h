// Every matrix product goes through here. Operands share a dtype, and sums are fp32.
#pragma once

#include "kernels/matmul/fused.h"
#include "ops/sinks.h"

namespace tigon {

// out = addend + a x b, or a x b^T. The addend is optional, may be one row for all, and may be `out`.
void multiply(const Call& call, const Array& a, const Array& b, bool transposed, const Array& addend,
              const Array& out);

// sink (+)= scale * (seed + a^T x b). The seed (fp32) and the scale (on the device) are optional.
void outer_product(const Call& call, const Array& a, const Array& b, const Sink& sink, const Array& seed = {},
                   const float* scale = nullptr);

// Runs it, unless separate kernels would serve better.
bool run_if_worth_fusing(const Call& call, const FusedProduct& op);

// An operand's rows. An index needs operands for which `can_fuse` holds.
struct PickedRows {
  Array source;
  const int32_t* index = nullptr;
  int64_t count = source.rows;
};

// A term thin x factor to add to a product, or none.
struct ThinTerm {
  Array thin;
  Array factor;

  bool present() const { return thin.owner.has_value(); }
  LowRank view() const { return {thin, factor}; }
};

// The same two for groups of rows, with one matrix of `b` or of the sink for each. See
// kernels/matmul/matmul.h.
void multiply_groups(const Call& call, const Groups& groups, const PickedRows& a, const Array& b,
                     bool transposed, const ThinTerm& extra, const Array& out);
void outer_product_groups(const Call& call, const Groups& groups, const PickedRows& a, const PickedRows& b,
                          const Sink& sink);

// Several of those into one sink, in one pass over it where the kernel can.
struct OuterTerm {
  Groups groups;
  PickedRows a;
  PickedRows b;
};
void sum_outer_products(const Call& call, std::span<const OuterTerm> terms, Sink sink);

}  // namespace tigon
