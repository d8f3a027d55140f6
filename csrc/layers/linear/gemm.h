// The entry points for every GEMM. Both operands have the same dtype, and accumulation is in fp32.
#pragma once

#include "kernels/gemm/fused.h"
#include "layers/sinks.h"

namespace tigon {

// Computes out = addend + a x b, or addend + a x b^T. The addend is optional. It may be one row, which is
// broadcast, or `out` itself.
void gemm(const Call& call, const Array& a, const Array& b, bool transposed, const Array& addend,
          const Array& out);

// Computes sink (+)= scale * (partial + a^T x b). `partial` (in fp32) and `scale` (on the device) are
// optional.
void wgrad(const Call& call, const Array& a, const Array& b, const Sink& sink, const Array& partial = {},
           const float* scale = nullptr);

// Runs the fused GEMM, unless separate kernels would be better. Returns whether it ran.
bool run_if_worth_fusing(const Call& call, const FusedGemm& op);

// An operand whose rows may be gathered through an index. An index needs operands for which `can_fuse` holds.
struct GatheredRows {
  Array source;
  const int32_t* index = nullptr;
  int64_t count = source.rows;
};

// An optional term, activations x factor, to add to a GEMM. `activations` is the low-rank intermediate
// result.
struct LoraTerm {
  Array activations;
  Array factor;

  bool present() const { return activations.owner.has_value(); }
  LowRank view() const { return {activations, factor}; }
};

// The grouped forms of `gemm` and `wgrad`, in which `b` or the sink has one matrix for each group of rows.
// See kernels/gemm/gemm.h.
void grouped_gemm(const Call& call, const Groups& groups, const GatheredRows& a, const Array& b,
                  bool transposed, const LoraTerm& lora, const Array& out);
void grouped_wgrad(const Call& call, const Groups& groups, const GatheredRows& a, const GatheredRows& b,
                   const Sink& sink);
// Adds a LoRA term, if there is one, to the result of a grouped GEMM that ran without it.
void add_lora_term(const Call& call, const Groups& groups, const LoraTerm& lora, bool transposed,
                   const Array& out);

// `sum_wgrads` adds several grouped wgrad GEMMs into one sink, in one pass over it where the kernel can.
struct WgradTerm {
  Groups groups;
  GatheredRows a;
  GatheredRows b;
};
void sum_wgrads(const Call& call, std::span<const WgradTerm> terms, Sink sink);

}  // namespace tigon
