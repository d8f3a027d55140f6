// Every matrix product goes through here. Operands share a dtype, and sums are fp32.
#pragma once

#include "kernels/gemm/fused.h"
#include "ops/sinks.h"

namespace tigon {

// out = addend + a x b, or a x b^T. The addend is optional, may be one row for all, and may be `out`.
void gemm(const Call& call, const Array& a, const Array& b, bool transposed, const Array& addend,
          const Array& out);

// sink (+)= scale * (seed + a^T x b). The seed (fp32) and the scale (on the device) are optional.
void wgrad(const Call& call, const Array& a, const Array& b, const Sink& sink, const Array& seed = {},
           const float* scale = nullptr);

// Runs it, unless separate kernels would serve better.
bool run_if_worth_fusing(const Call& call, const FusedGemm& op);

// An operand's rows. An index needs operands for which `can_fuse` holds.
struct GatheredRows {
  Array source;
  const int32_t* index = nullptr;
  int64_t count = source.rows;
};

// A term thin x factor to add to a product, or none.
struct LoraTerm {
  Array thin;
  Array factor;

  bool present() const { return thin.owner.has_value(); }
  LowRank view() const { return {thin, factor}; }
};

// The same two for groups of rows, with one matrix of `b` or of the sink for each. See
// kernels/gemm/gemm.h.
void grouped_gemm(const Call& call, const Groups& groups, const GatheredRows& a, const Array& b,
                  bool transposed, const LoraTerm& lora, const Array& out);
void grouped_wgrad(const Call& call, const Groups& groups, const GatheredRows& a, const GatheredRows& b,
                   const Sink& sink);

// Several of those into one sink, in one pass over it where the kernel can.
struct WgradTerm {
  Groups groups;
  GatheredRows a;
  GatheredRows b;
};
void sum_wgrads(const Call& call, std::span<const WgradTerm> terms, Sink sink);

}  // namespace tigon
