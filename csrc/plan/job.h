// All that the planner is told: a model and how it trains, the data, the cluster, and the settings to try.
#pragma once

#include <optional>
#include <vector>

#include "plan/portion.h"

namespace tigon {

// Text layer i is at kFirstLayer + i.
enum Place : int64_t { kTower, kMergers, kEmbedding, kHead, kFirstLayer };

enum class Kind : int64_t { vector, matrix, bank, adapter, bank_adapter };

// Parameters that lie in one place and are treated alike.
struct Weights {
  int64_t place = kTower;
  Kind kind = Kind::matrix;
  int64_t trains = 0;
  int64_t is_split = 0;  // by tensor parallelism
  int64_t is_sharded = 0;
  int64_t is_tied = 0;  // The embedding and the head are then one tensor, where a rank has both.
  int64_t is_reference = 0;
  int64_t bits = 0;  // if they are quantised
  int64_t elements = 0;
  int64_t adapted_width = 0;  // an adapter's elements over its rank
};

struct Method {
  int64_t has_masters = 0;
  int64_t is_mxfp8 = 0;     // whose speed is assumed
  int64_t is_balanced = 0;  // whether all experts get the same load
  int64_t replays_graphs = 0;
  int64_t more_passes = 0;     // forward only, such as a reference's
  int64_t reached_layers = 0;  // by the backward pass
  int64_t reached_blocks = 0;
  int64_t injected_layers = 0;  // that take deepstack features
  int64_t step_units = 1;       // samples, pairs or packed rows, on all ranks
  int64_t asked_units = 1;      // in a micro-batch
};

// GRPO's. A step's units are then its completions.
struct Rollouts {
  int64_t generations = 0;  // for each prompt; 0 without rollouts
  int64_t new_tokens = 0;
  int64_t prompt_tokens = 0;  // in a typical one
  int64_t longest_prompt = 0;
  int64_t most_rows = 0;
  int64_t prefill_tokens = 0;
  int64_t mini_batches = 1;
  int64_t iterations = 1;
};

// Rates are what the GPU sustains, and what its links carry each way at most, in a second.
struct Cluster {
  double gpus = 1;
  double node = 1;    // GPUs in each
  double domain = 1;  // GPUs that fast links join
  double flops = 0;
  double memory_rate = 0;
  double link_rate = 0;
  double network_rate = 0;
  double host_rate = 0;
  double room_bytes = 0;  // for tensors
  double host_bytes = 0;  // for each GPU
};

// What a rank of several sets aside. plan/search.py says where each comes from.
struct Reserves {
  double library_bytes = 0;
  double end_bytes = 0;  // to gather each element of the embedding or the head
  double layer_bytes = 0;
  double room_with_experts = 1;
  double pipeline_bytes = 0;  // at most
};

struct MicroBatch {
  int64_t units = 1;
  Load typical;
  Load largest;
};

// See parallel/layout.py.
struct Sizes {
  int64_t pipeline = 1;
  int64_t interleaved = 1;
  int64_t tensor = 1;
  int64_t context = 1;
  int64_t expert = 1;
  int64_t shard = 1;
  int64_t bank_shard = 1;

  int64_t sharing() const { return tensor * context; }
};

struct Layout : Sizes {
  std::vector<int64_t> stages;  // each one's layers; none, if the planner is to choose
};

struct Job {
  StepShape model;                    // with every block, and no rows
  std::vector<int64_t> is_recurrent;  // for each text layer
  std::vector<Weights> weights;
  Method method;
  Rollouts rollouts;
  Cluster cluster;
  Reserves reserves;
  double unevenness = 0;  // the standard deviation of a unit's tokens, over their mean
  // What is left out is chosen.
  std::optional<Recompute> level;
  std::optional<bool> offloads_activations;
  std::optional<bool> offloads_optimizer;

  int64_t data_ranks(const Sizes& sizes) const { return cluster.gpus / (sizes.pipeline * sizes.sharing()); }
};

}  // namespace tigon
