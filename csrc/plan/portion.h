// What one rank sees of a model and of a micro-batch.
#pragma once

#include "plan/memory.h"

namespace tigon {

// A micro-batch.
struct Load {
  int64_t tokens = 0;
  int64_t pairs = 0;  // of a query and a key, after the causal mask
  int64_t labelled = 0;
  int64_t patches = 0;
  int64_t patch_pairs = 0;
  int64_t longest_frame = 0;
};

struct Portion {
  int64_t is_first = 1;
  int64_t is_last = 1;
  int64_t sharing = 1;  // the ranks that divide a micro-batch's rows
  int64_t ways = 1;     // that each projection is split
  int64_t expert_ranks = 1;
  int64_t in_flight = 1;
};

// How many of the other `places` a row visits, if each holds as many experts.
double visits_for_each_row(int64_t places, int64_t top_k);

// `model` has the rank's own blocks, and no rows yet.
StepShape on_rank(StepShape model, const Load& load, const Portion& portion);

}  // namespace tigon
