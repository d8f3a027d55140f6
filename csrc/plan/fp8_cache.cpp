#include "plan/fp8_cache.h"

#include "kernels/expert_sort/expert_sort.h"
#include "kernels/gemm/fp8.h"

namespace tigon {
namespace {

constexpr double kUsedShare = 0.8;  // of the unused memory; the rest is for the model's error
constexpr double kCopyLayouts = 2;  // rowwise and columnwise

// Both operands of the experts' two wgrad GEMMs, in every layer.
double deferred_bytes(const StackShape& text) {
  const int64_t slots = slots_for(text.rows * text.top_k, text.experts);
  return static_cast<double>(text.blocks * slots * (2 * text.width + 3 * text.inner_width));
}

}  // namespace

bool fp8_may_hold(double bytes, double unused_bytes) { return bytes <= kUsedShare * unused_bytes; }

std::vector<int64_t> fp8_runs(std::span<const double> bytes, double unused_bytes) {
  std::vector<int64_t> runs;
  double held = 0;
  for (const double each : bytes) {
    if (runs.empty() || runs.back() == kMaxFp8Terms || !fp8_may_hold(held, unused_bytes)) {
      runs.push_back(0);
      held = 0;
    }
    ++runs.back();
    held += each;
  }
  return runs;
}

Fp8Cache choose_fp8_cache(const Layout& layout, const RankParameters& parameters, const StackShape& text,
                          double unused_bytes, int64_t max_run) {
  Fp8Cache cache;
  if (!text.is_fp8) return cache;
  const double experts = text.experts_in_bf16 ? 0 : parameters.text.experts / layout.expert;
  const double copies =
      kCopyLayouts * text.fp8_value_bytes() * (parameters.text.dense / layout.tensor + experts);
  cache.has_copies = parameters.quantized_bytes == 0 && fp8_may_hold(copies, unused_bytes);
  cache.bytes = cache.has_copies ? copies : 0;
  if (parameters.text.experts_trained == 0 || max_run < 2 || text.experts_in_bf16 || text.is_mxfp8)
    return cache;

  const double each = deferred_bytes(text);
  const auto runs = fp8_runs(std::vector(max_run, each), unused_bytes - cache.bytes);
  cache.expert_wgrad_share = static_cast<double>(runs.size()) / max_run;
  cache.bytes += (runs.front() - 1) * each;
  return cache;
}

}  // namespace tigon
