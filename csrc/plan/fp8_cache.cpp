#include "plan/fp8_cache.h"

#include <cmath>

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

Fp8Shares fp8_shares(const StackShape& stack, const Matrices& matrices) {
  if (!stack.is_fp8() || stack.blocks == 0) return {};
  const double of_mlps = stack.mlp_in_fp8 ? 1 - (stack.last_mlp_in_bf16 ? 1.0 / stack.blocks : 0) : 0;
  const double of_mixers = stack.mixer_in_fp8 ? 1 : 0;
  if (stack.experts > 0) return {of_mixers, of_mlps};
  const auto in_mlps = static_cast<double>(stack.blocks * stack.width * 3 * stack.inner_width);
  return {std::lerp(of_mixers, of_mlps, in_mlps / matrices.dense)};
}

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
  if (!text.is_fp8()) return cache;
  const Matrices& matrices = parameters.text;
  const Fp8Shares shares = fp8_shares(text, matrices);
  const auto in_fp8 = [&](double dense, double experts) {
    return shares.dense * dense / layout.tensor + shares.experts * experts / layout.expert;
  };
  const double copies = kCopyLayouts * text.fp8_value_bytes() * in_fp8(matrices.dense, matrices.experts);
  cache.has_copies = parameters.quantized_bytes == 0 && fp8_may_hold(copies, unused_bytes);
  cache.bytes = cache.has_copies ? copies : 0;
  cache.trained_copied = cache.has_copies ? in_fp8(matrices.dense_trained, matrices.experts_trained) : 0;
  if (matrices.experts_trained == 0 || max_run < 2 || !text.mlp_in_fp8 || text.is_mxfp8) return cache;

  const double each = shares.experts * deferred_bytes(text);
  const auto runs = fp8_runs(std::vector(max_run, each), unused_bytes - cache.bytes);
  cache.expert_wgrad_share = static_cast<double>(runs.size()) / max_run;
  cache.bytes += (runs.front() - 1) * each;
  return cache;
}

}  // namespace tigon
