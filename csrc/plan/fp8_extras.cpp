#include "plan/fp8_extras.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "kernels/dispatch/dispatch.h"
#include "kernels/matmul/fp8.h"

namespace tigon {
namespace {

constexpr double kUsedShare = 0.8;  // of the unused memory, as in train/fp8_memory.py
constexpr double kCopyBytes = 2;    // one for each layout

// Both operands of both banks' gradients, in every layer.
double waiting_bytes(const StackShape& text) {
  const int64_t slots = slots_for(text.rows * text.top_k, text.experts);
  return static_cast<double>(text.blocks * slots * (2 * text.width + 3 * text.inner_width));
}

}  // namespace

Fp8Extras choose_fp8_extras(const Job& job, const Sizes& sizes, const Holdings& holdings,
                            const StackShape& text, double unused_bytes, int64_t may_wait) {
  Fp8Extras extras;
  if (text.is_fp8 == 0 || job.method.is_mxfp8 != 0) return extras;
  const double copies =
      kCopyBytes * (holdings.text.dense / sizes.tensor + holdings.text.banks / sizes.expert);
  extras.has_copies = holdings.quantized_bytes == 0 && copies <= kUsedShare * unused_bytes;
  extras.bytes = extras.has_copies ? copies : 0;
  if (holdings.text.banks_trained == 0) return extras;

  const double each = waiting_bytes(text);
  int64_t together = 1;
  while (together < std::min<int64_t>(may_wait, kMaxFp8Terms) &&
         together * each <= kUsedShare * (unused_bytes - extras.bytes))
    ++together;
  extras.bank_writes = static_cast<double>(ceil_div(may_wait, together)) / may_wait;
  extras.bytes += (together - 1) * each;
  return extras;
}

}  // namespace tigon
