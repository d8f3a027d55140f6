#include "plan/fp8_extras.h"

#include "kernels/dispatch/dispatch.h"
#include "kernels/matmul/fp8.h"

namespace tigon {
namespace {

constexpr double kUsedShare = 0.8;  // of the unused memory; the rest is for the model's error
constexpr double kCopyBytes = 2;    // one for each layout

// Both operands of both banks' gradients, in every layer.
double waiting_bytes(const StackShape& text) {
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

Fp8Extras choose_fp8_extras(const Job& job, const Sizes& sizes, const Holdings& holdings,
                            const StackShape& text, double unused_bytes, int64_t may_wait) {
  Fp8Extras extras;
  if (text.is_fp8 == 0 || job.method.is_mxfp8 != 0) return extras;
  const double copies =
      kCopyBytes * (holdings.text.dense / sizes.tensor + holdings.text.banks / sizes.expert);
  extras.has_copies = holdings.quantized_bytes == 0 && fp8_may_hold(copies, unused_bytes);
  extras.bytes = extras.has_copies ? copies : 0;
  if (holdings.text.banks_trained == 0 || may_wait < 2) return extras;

  const double each = waiting_bytes(text);
  const auto runs = fp8_runs(std::vector(may_wait, each), unused_bytes - extras.bytes);
  extras.bank_writes = static_cast<double>(runs.size()) / may_wait;
  extras.bytes += (runs.front() - 1) * each;
  return extras;
}

}  // namespace tigon
