#include "plan/portion.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"

namespace tigon {
namespace {

// As chunk_rows_for in ops/loss.py.
int64_t logit_rows(const StepShape& step) {
  if (step.head_trains == 0) return 2048;
  const int64_t rows = step.labelled;
  const int64_t chunk = rows <= 4096 ? 2048 : rows <= 12288 ? 4096 : 8192;
  return rows <= chunk + step.text.width * 4 / step.element_bytes ? std::max(chunk, rows) : chunk;
}

}  // namespace

double visits_for_each_row(int64_t places, int64_t top_k) {
  return (places - 1) * (1 - std::pow(1 - 1.0 / places, top_k));
}

StepShape on_rank(StepShape model, const Load& load, const Portion& portion) {
  StackShape& text = model.text;
  text.rows = ceil_div(load.tokens, portion.sharing);
  text.attended_pairs = load.pairs / portion.sharing;
  text.guest_rows = text.rows * visits_for_each_row(portion.expert_ranks, text.top_k);
  if (portion.ways > 1) text.pooled_rows = text.rows * portion.ways * (text.experts > 0 ? 1 : 2);

  if (portion.is_first != 0 && load.patches > 0) {
    // The tower's ranks take whole frames.
    model.vision.rows = std::max(ceil_div(load.patches, portion.sharing), load.longest_frame);
    model.vision.attended_pairs = load.patch_pairs / portion.sharing;
  } else {
    model.vision = {};
  }

  model.vocabulary /= portion.ways;
  model.labelled = portion.is_last * std::min(load.labelled, text.rows * portion.ways);
  model.logit_rows = logit_rows(model);
  model.in_flight = portion.in_flight;
  return model;
}

}  // namespace tigon
