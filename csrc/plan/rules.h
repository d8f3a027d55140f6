// The rules that a run follows and that the planner must predict. The run asks them through ops/plan.cpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/arithmetic.h"
#include "layers/moe/footprint.h"

namespace tigon {

// The most rows at which CUDA graphs replay a stack of blocks, or 0 if they never do. Graphs pay off only
// while launching a block takes longer than running it. A row meets `active_parameters` of those stored.
inline double cuda_graph_max_rows(int64_t blocks, double stored_parameters, double active_parameters) {
  // About what an H100 gets through while the host launches one block's forward and backward pass.
  constexpr double kLaunchFlops = 6e11;
  constexpr double kLaunchParameters = 3e8;
  return stored_parameters < kLaunchParameters * blocks ? kLaunchFlops * blocks / (6 * active_parameters) : 0;
}

// A graph needs weights that never move, and rows that it may pad. It has one set of saved tensors, where a
// pipeline has several micro-batches in flight. The experts' exchanges must have sizes that the host knows.
inline bool cuda_graphs_suit_layout(int64_t pipeline, int64_t tensor, int64_t context, int64_t expert,
                                    int64_t shard, bool gathers_tokens) {
  return pipeline * tensor * context * shard == 1 && (expert == 1 || gathers_tokens);
}

// Whether collectives overlap dense GEMMs in every pass, so that those which need all of their SMs must leave
// some to NCCL. On Hopper, tokens travel beside grouped GEMMs, which use whatever SMs are free, and the other
// weights of an MoE layer are so few that their collectives are brief.
inline bool leaves_sms(int64_t pipeline, int64_t sequence_ranks, int64_t expert, int64_t shard,
                       int64_t expert_shard, bool on_hopper) {
  return pipeline * sequence_ranks * (on_hopper && expert > 1 ? expert_shard : expert * shard) > 1;
}

// The chance that a token chooses an expert on a given one of `ranks`, if it chooses evenly.
inline double chance_of_visit(int64_t ranks, int64_t top_k) { return 1 - std::pow(1 - 1.0 / ranks, top_k); }

// Whether expert parallelism all-gathers its tokens, which needs no token counts on the host. That sends a
// token even to ranks that it has not chosen, so those must be few, and within a node. It also gives the
// experts slots for the worst routing, so the kernels must spend no time on those that stay empty.
inline bool gathers_tokens(int64_t expert_ranks, int64_t node_ranks, int64_t top_k, bool skips_empty_slots) {
  constexpr double kMinUsefulShare = 0.6;
  return expert_ranks > 1 && node_ranks % expert_ranks == 0 && skips_empty_slots &&
         chance_of_visit(expert_ranks, top_k) >= kMinUsefulShare;
}

// The chunks in which tokens are all-gathered. One chunk's experts hide another's transfer, but each reads
// the weights anew, so only long transfers are split. More chunks bound the slots of a long micro-batch.
inline int64_t token_gather_chunks(int64_t rows, int64_t expert_ranks, int64_t top_k) {
  constexpr int64_t kMinReceivedRows = 12288;
  constexpr int64_t kMaxSlots = 3 << 16;
  return std::max(std::clamp<int64_t>(rows * (expert_ranks - 1) / kMinReceivedRows, 1, kChunksPerWgrad),
                  ceil_div(rows * expert_ranks * top_k, kMaxSlots));
}

// The chunks of rows in which tensor parallelism overlaps its collectives with the projections. Each chunk
// reads the weights and accumulates their gradients, so it must have enough of the `gathered_rows`.
inline int64_t tensor_parallel_chunks(int64_t gathered_rows) {
  return std::clamp<int64_t>(gathered_rows / 4096, 1, 4);
}

// The most groups of heads in which context parallelism overlaps its all-to-alls with attention. Each group
// of a rank's `heads` must have enough tiles of queries to keep all SMs busy.
inline int64_t context_parallel_chunks(int64_t whole_rows, int64_t heads) {
  return std::clamp<int64_t>(whole_rows * heads >> 17, 1, 4);
}

// The rows of logits that the loss holds at once. Chunks are large if the head trains, because each one
// passes over the head's whole gradient.
inline int64_t loss_chunk_rows(int64_t rows, int64_t width, int64_t element_bytes, bool head_trains) {
  if (!head_trains) return 2048;
  const int64_t chunk = rows <= 4096 ? 2048 : rows <= 12288 ? 4096 : 8192;
  // A second chunk brings an fp32 sum of that gradient, which is as large as this many rows of logits.
  const int64_t rows_per_sum = width * 4 / element_bytes;
  return rows <= chunk + rows_per_sum ? std::max(chunk, rows) : chunk;
}

// The rows that the last text layer computes after its mixer. Gathering the labelled ones takes a few passes
// over memory, which pay only if they leave out enough of the others.
inline int64_t last_layer_rows(int64_t rows, int64_t labelled) {
  return labelled > 0 && 8 * labelled <= 7 * rows ? labelled : rows;
}

// The most micro-batches whose activations a pipeline's first rank holds, counted over all its layers.
inline int64_t pipeline_in_flight(int64_t ranks, int64_t stages_per_rank) {
  if (stages_per_rank == 1 || ranks == 1) return ranks;
  return ceil_div(2 * (ranks - 1) + (stages_per_rank - 1) * ranks + 1, stages_per_rank);
}

// The most messages between stages that a rank has buffers for, beside those that its layers have saved.
inline int64_t pipeline_messages(int64_t ranks, int64_t stages_per_rank) {
  return stages_per_rank > 1 ? ranks + 7 : 7;
}

// The slots in which an interleaved pipeline waits, beyond filling and draining. Micro-batches go round the
// ranks in groups of `ranks`, and a last group that is short takes as long for each round as a full one.
inline int64_t pipeline_empty_slots(int64_t micro_batches, int64_t ranks, int64_t stages_per_rank) {
  return (round_up(micro_batches, ranks) - micro_batches) * (stages_per_rank - 1);
}

}  // namespace tigon
