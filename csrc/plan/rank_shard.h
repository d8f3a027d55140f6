// What one rank sees of a model and of a micro-batch.
#pragma once

#include "plan/memory.h"

namespace tigon {

// The amounts of work in a micro-batch.
struct BatchShape {
  int64_t tokens = 0;
  int64_t attention_pairs = 0;  // of a query and a key, after the causal mask
  int64_t labelled = 0;
  int64_t patches = 0;
  int64_t patch_pairs = 0;
  int64_t max_frame_patches = 0;
  int64_t shared_tokens = 0;  // those that have an earlier sample's rows

  TIGON_FIELDS(tokens, attention_pairs, labelled, patches, patch_pairs, max_frame_patches, shared_tokens)
};

// A rank's part in the layout.
struct RankShard {
  bool is_first = true;        // It has the pipeline's first stage, and so the vision tower.
  bool is_last = true;         // It has the last stage, and so the head.
  int64_t sequence_ranks = 1;  // the ranks that divide a micro-batch's rows
  int64_t tp_size = 1;
  int64_t expert_ranks = 1;
  int64_t in_flight = 1;
  bool gathers_tokens = false;  // Expert parallelism all-gathers its tokens.

  TIGON_FIELDS(is_first, is_last, sequence_ranks, tp_size, expert_ranks, in_flight, gathers_tokens)
};

// The expected number of other ranks, or nodes, that a token is sent to, if `holders` share the experts
// evenly.
double destinations_per_token(int64_t holders, int64_t top_k);

// Fills in the rows of `model`, which has the rank's own blocks.
StepShape shape_on_rank(StepShape model, const BatchShape& batch, const RankShard& shard);

}  // namespace tigon
