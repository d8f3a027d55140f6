// All that the planner is told: a model and how it trains, the data, the cluster, and the settings to try.
#pragma once

#include <optional>
#include <vector>

#include "plan/rank_shard.h"
#include "plan/rules.h"

namespace tigon {

// Where parameters lie in a model. Text layer i is at location kFirstLayer + i.
enum Location : int64_t { kTower, kMergers, kEmbedding, kHead, kFirstLayer };
constexpr Names<5> names_of(Location) { return {"tower", "mergers", "embedding", "head", "layer"}; }

// No GEMM reads a `vector`, whatever its shape.
enum class ParameterKind { vector, matrix, experts, adapter, expert_adapter };
constexpr Names<5> names_of(ParameterKind) {
  return {"vector", "matrix", "experts", "adapter", "expert_adapter"};
}

// Parameters that lie in one location and are treated alike.
struct ParameterGroup {
  Location part = kTower;
  int64_t layer = 0;  // 0 outside the text layers
  ParameterKind kind = ParameterKind::matrix;
  bool trains = false;
  bool is_split = false;    // by tensor parallelism
  bool is_sharded = false;  // by FSDP
  bool is_tied = false;     // The embedding and the head are then one tensor, where a rank has both.
  bool is_reference = false;
  int64_t bits = 0;  // 0 unless they are quantised
  int64_t elements = 0;
  int64_t adapted_width = 0;  // an adapter's elements, divided by its LoRA rank

  int64_t location() const { return part + layer; }

  TIGON_FIELDS(part, layer, kind, trains, is_split, is_sharded, is_tied, is_reference, bits, elements,
               adapted_width)
};

// How the model trains.
struct Method {
  bool is_balanced = false;  // All experts get the same load.
  bool cuda_graphs = false;
  int64_t extra_forward_passes = 0;  // such as a reference model's
  int64_t backward_layers = 0;       // the text layers that the backward pass reaches
  int64_t backward_vision_blocks = 0;
  int64_t deepstack_layers = 0;  // the text layers that take deepstack features

  TIGON_FIELDS(is_balanced, cuda_graphs, extra_forward_passes, backward_layers, backward_vision_blocks,
               deepstack_layers)
};

// The tokens of a micro-batch from which a run keeps a part of its layers in FP8. models/fp8_gain.py finds
// them.
struct Fp8BreakEven {
  int64_t with_copies = 0;
  int64_t without_copies = 0;

  bool is_reached(int64_t tokens, bool has_copies) const {
    return tokens >= (has_copies ? with_copies : without_copies);
  }

  TIGON_FIELDS(with_copies, without_copies)
};

// AdamW's bytes for each trained element, and its staging buffers, as optim/state_size.py declares them.
struct OptimizerSize {
  double gradient = 0;
  double moments = 0;
  double master = 0;  // 0 without master weights
  double offloaded_master = 0;
  double update_traffic = 0;
  double page_elements = 0;
  double offload_streams = 0;

  TIGON_FIELDS(gradient, moments, master, offloaded_master, update_traffic, page_elements, offload_streams)
};

// GRPO's rollouts. With them, batch sizes count completions.
struct Rollouts {
  int64_t generations = 0;  // for each prompt; 0 without rollouts
  int64_t max_new_tokens = 0;
  int64_t prompt_tokens = 0;  // in a typical prompt
  int64_t max_prompt_tokens = 0;
  int64_t max_rows = 0;
  int64_t prefill_tokens = 0;
  int64_t mini_batches = 1;
  int64_t iterations = 1;

  TIGON_FIELDS(generations, max_new_tokens, prompt_tokens, max_prompt_tokens, max_rows, prefill_tokens,
               mini_batches, iterations)
};

// FLOP/s and memory bandwidth are what a GPU sustains. The other bandwidths are peaks, each way.
struct Cluster {
  double gpus = 1;
  double gpus_per_node = 1;
  double domain = 1;  // the GPUs that NVLink, or else PCIe, joins
  double flops = 0;
  double sms = 0;
  double memory_bandwidth = 0;
  double link_bandwidth = 0;
  double network_bandwidth = 0;
  double host_bandwidth = 0;
  double memory_budget = 0;  // the bytes that tensors may take on a GPU
  double host_bytes = 0;     // for each GPU

  TIGON_FIELDS(gpus, gpus_per_node, domain, flops, sms, memory_bandwidth, link_bandwidth, network_bandwidth,
               host_bandwidth, memory_budget, host_bytes)
};

// What each rank of a distributed job sets aside.
struct Reserves {
  double nccl_bytes = 0;
  double nccl_sms = 0;             // those that a collective holds while it runs
  double head_gather_bytes = 0;    // FSDP's buffers, for each element of the embedding or the head
  double layer_gather_bytes = 0;   // the same for a layer
  double expert_budget_share = 1;  // the share of free memory that is planned under expert parallelism

  TIGON_FIELDS(nccl_bytes, nccl_sms, head_gather_bytes, layer_gather_bytes, expert_budget_share)
};

// A micro-batch size to try, and what such a micro-batch holds.
struct MicroBatch {
  int64_t size = 1;
  BatchShape typical;
  BatchShape largest;

  TIGON_FIELDS(size, typical, largest)
};

// How the ranks divide a job. See parallel/layout.py.
struct Layout {
  int64_t pipeline = 1;
  int64_t stages_per_rank = 1;
  int64_t tensor = 1;
  int64_t context = 1;
  int64_t expert = 1;
  int64_t shard = 1;
  int64_t expert_shard = 1;
  std::vector<int64_t> stages;  // each stage's layers; empty if the planner is to choose

  // The ranks that divide each micro-batch's rows.
  int64_t sequence_ranks() const { return tensor * context; }

  TIGON_FIELDS(pipeline, stages_per_rank, tensor, context, expert, shard, expert_shard, stages)
};

struct Job {
  StepShape model;                 // with every block, and no rows
  std::vector<bool> is_recurrent;  // for each text layer
  std::vector<ParameterGroup> parameter_groups;
  Method method;
  Fp8BreakEven mixer_break_even;
  Fp8BreakEven mlp_break_even;  // or the experts'
  OptimizerSize optimizer;
  Rollouts rollouts;
  Cluster cluster;
  Reserves reserves;
  // Batch sizes count samples, pairs or packed rows.
  int64_t global_batch = 1;
  int64_t requested_micro_batch = 1;
  double length_variation = 0;  // the standard deviation of a sample's tokens, over their mean
  // The planner chooses those that are left empty.
  std::optional<Recompute> recompute;
  std::optional<bool> offloads_activations;
  std::optional<bool> offloads_optimizer;

  int64_t data_ranks(const Layout& layout) const {
    return cluster.gpus / (layout.pipeline * layout.sequence_ranks());
  }

  bool gathers_tokens(const Layout& layout) const {
    const StackShape& text = model.text;
    const bool casts_all_slots = text.is_fp8() && (text.is_mxfp8 || text.emulates_fp8);
    return tigon::gathers_tokens(layout.expert, static_cast<int64_t>(cluster.gpus_per_node), text.top_k,
                                 model.kernel_path != KernelPath::library && !casts_all_slots);
  }

  TIGON_FIELDS(model, is_recurrent, parameter_groups, method, mixer_break_even, mlp_break_even, optimizer,
               rollouts, cluster, reserves, global_batch, requested_micro_batch, length_variation, recompute,
               offloads_activations, offloads_optimizer)
};

}  // namespace tigon
