#include "plan/rank_shard.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "plan/rules.h"

namespace tigon {

double destinations_per_token(int64_t holders, int64_t top_k) {
  return (holders - 1) * chance_of_visit(holders, top_k);
}

StepShape shape_on_rank(StepShape model, const BatchShape& batch, const RankShard& shard) {
  StackShape& text = model.text;
  text.rows = ceil_div(batch.tokens - batch.shared_tokens, shard.sequence_ranks);
  text.repeated_rows = ceil_div(batch.shared_tokens, shard.sequence_ranks);
  // A shared prefix has no queries. This takes it for the same part of every sample.
  const double shared = static_cast<double>(batch.shared_tokens) / std::max<int64_t>(batch.tokens, 1);
  text.attention_pairs = batch.attention_pairs * (1 - shared * shared) / shard.sequence_ranks;
  text.received_rows = text.rows * destinations_per_token(shard.expert_ranks, text.top_k);
  if (shard.gathers_tokens) {
    text.received_rows = text.rows * (shard.expert_ranks - 1);
    text.gather_chunks = token_gather_chunks(text.rows, shard.expert_ranks, text.top_k);
  }
  text.last_mlp_in_bf16 = text.last_mlp_in_bf16 && shard.is_last;
  text.is_split = shard.sequence_ranks > 1 || shard.expert_ranks > 1;
  if (shard.tp_size > 1) text.gathered_rows = text.rows * shard.tp_size * (text.experts > 0 ? 1 : 2);

  if (shard.is_first && batch.patches > 0) {
    // Ranks divide the vision tower's work by whole frames.
    model.vision.rows = std::max(ceil_div(batch.patches, shard.sequence_ranks), batch.max_frame_patches);
    model.vision.attention_pairs = batch.patch_pairs / shard.sequence_ranks;
  } else {
    model.vision = {};
  }

  model.vocabulary /= shard.tp_size;
  model.labelled = shard.is_last ? std::min(batch.labelled, text.rows * shard.tp_size) : 0;
  model.logit_rows = loss_chunk_rows(model.labelled, text.width, model.element_bytes, model.head_trains);
  if (model.drops_unread_rows && shard.sequence_ranks == 1)
    model.unread_rows = text.rows - last_layer_rows(text.rows, model.labelled);
  model.in_flight = shard.in_flight;
  return model;
}

}  // namespace tigon
