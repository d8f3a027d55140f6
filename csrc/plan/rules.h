// The rules that a run follows and that the planner must predict. The run asks them through ops/plan.cpp.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"

namespace tigon {

// The most rows at which CUDA graphs replay a stack of blocks, or 0 if they never do. Graphs pay off only
// while launching a block takes longer than running it. A row meets `active_parameters` of those stored.
inline double cuda_graph_max_rows(int64_t blocks, double stored_parameters, double active_parameters) {
  // About what an H100 gets through while the host launches one block's forward and backward pass.
  constexpr double kLaunchFlops = 6e11;
  constexpr double kLaunchParameters = 3e8;
  return stored_parameters < kLaunchParameters * blocks ? kLaunchFlops * blocks / (6 * active_parameters) : 0;
}

// Graphs capture no collectives, so every rank must hold the whole model and whole micro-batches.
inline bool cuda_graphs_suit_layout(int64_t pipeline, int64_t tensor, int64_t context, int64_t expert,
                                    int64_t shard) {
  return pipeline * tensor * context * expert * shard == 1;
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

// Messages between stages are padded, so that their buffers seldom have to be built again.
inline int64_t pipeline_padded_rows(int64_t rows) { return round_up(rows, 256); }

// The micro-batches in each round of a step. torch holds buffers of `bytes_each` for every micro-batch of a
// round, so a long step is run in several. An interleaved schedule needs a multiple of the ranks.
inline int64_t pipeline_round_size(int64_t micro_batches, int64_t ranks, int64_t stages_per_rank,
                                   int64_t bytes_each) {
  constexpr int64_t kMaxBufferBytes = int64_t{1} << 32;
  const int64_t multiple = stages_per_rank > 1 ? ranks : 1;
  const int64_t max_size = std::max(ranks, kMaxBufferBytes / bytes_each / multiple * multiple);
  const int64_t rounds = ceil_div(micro_batches, max_size);
  return round_up(std::max(ranks, ceil_div(micro_batches, rounds)), multiple);
}

}  // namespace tigon
