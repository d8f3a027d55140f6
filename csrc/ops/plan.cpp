// The planner's operators. Structs cross as JSON objects in both directions, so fields are matched by name.
#include <algorithm>

#include "core/json.h"
#include "layers/call.h"
#include "plan/decoding.h"
#include "plan/fp8_cache.h"
#include "plan/rules.h"
#include "plan/search.h"

namespace tigon {
namespace {

// The part of a run's planning request that is the same for every micro-batch, and so is encoded once.
struct RankSetup {
  StepShape model;
  RankShard shard;
  std::optional<Recompute> recompute;
  std::optional<bool> offloads;
  HostLink host_link;

  StepShape step(const std::string& batch) const {
    require(std::min({shard.sequence_ranks, shard.tp_size, shard.expert_ranks}) > 0,
            "tigon.plan: a shard needs at least one rank");
    return shape_on_rank(model, from_json<BatchShape>(batch, "batch"), shard);
  }
  ActivationRequest request(int64_t memory_budget) const {
    return {memory_budget, recompute, offloads, host_link};
  }

  TIGON_FIELDS(model, shard, recompute, offloads, host_link)
};

// A run sends the same setup with every micro-batch, so the latest one is cached and not parsed again.
const RankSetup& parsed_setup(const std::string& json) {
  thread_local std::optional<std::pair<std::string, RankSetup>> latest;
  if (!latest || latest->first != json) latest = {json, from_json<RankSetup>(json, "setup")};
  return latest->second;
}

std::tuple<std::string, int64_t> plan_activations(const std::string& setup_json, const std::string& batch,
                                                  int64_t memory_budget) {
  const RankSetup& setup = parsed_setup(setup_json);
  const StepShape step = setup.step(batch);
  const ActivationPlan plan = choose_activation_plan(step, setup.request(memory_budget));
  return {to_json(plan), peak_bytes(step, plan)};
}

std::string plan_gather_policy(const std::string& setup_json, const std::string& batch, int64_t memory_budget,
                               const std::string& gathered) {
  const RankSetup& setup = parsed_setup(setup_json);
  return to_json(choose_gather_policy(setup.step(batch), setup.request(memory_budget),
                                      from_json<GatheredBytes>(gathered, "gathered")));
}

std::string plan_decoding(const std::string& model, const std::string& request_json, int64_t memory_budget) {
  const auto request = from_json<DecodeRequest>(request_json, "request");
  require(std::min({request.prompts, request.generations, request.expert_ranks}) > 0,
          "tigon.plan: there is nothing to decode");
  return to_json(size_decoding(from_json<StepShape>(model, "model"), request, memory_budget));
}

bool plan_fp8_copies(int64_t bytes, int64_t unused_bytes) { return fp8_may_hold(bytes, unused_bytes); }

std::vector<int64_t> plan_fp8_runs(const std::vector<int64_t>& bytes, int64_t unused_bytes) {
  return fp8_runs(std::vector<double>(bytes.begin(), bytes.end()), unused_bytes);
}

void check_layout(const Job& job, const Layout& layout) {
  const int64_t count = layout.pipeline * layout.stages_per_rank;
  require(std::min({count, layout.sequence_ranks(), layout.expert, layout.shard, layout.expert_shard}) > 0 &&
              job.data_ranks(layout) > 0,
          "tigon.plan: a layout does not suit the cluster");
  const auto& stages = layout.stages;
  require(
      stages.empty() || (std::ssize(stages) == count && std::ranges::min(stages) > 0 &&
                         std::accumulate(stages.begin(), stages.end(), int64_t{0}) == job.model.text.blocks),
      "tigon.plan: a layout's stages do not add up to the model");
}

std::string plan_search(const std::string& job_json, const std::string& layouts_json,
                        const std::string& micro_batches_json, int64_t count) {
  const auto job = from_json<Job>(job_json, "job");
  const int64_t layers = job.model.text.blocks;
  require(
      std::ssize(job.is_recurrent) == layers &&
          std::ranges::all_of(job.parameter_groups, [&](const auto& group) { return group.layer < layers; }),
      "tigon.plan: the parameters are not those of ", layers, " layers");
  const auto layouts = from_json<std::vector<Layout>>(layouts_json, "layouts");
  for (const Layout& layout : layouts) check_layout(job, layout);
  const auto micro_batches = from_json<std::vector<MicroBatch>>(micro_batches_json, "micro_batches");
  require(std::ranges::all_of(micro_batches, [](const auto& each) { return each.size > 0; }),
          "tigon.plan: a micro-batch is empty");
  return to_json(search(job, layouts, micro_batches, std::max<int64_t>(0, count)));
}

int64_t checked_loss_chunk_rows(int64_t rows, int64_t width, int64_t element_bytes, bool head_trains) {
  require(element_bytes > 0, "tigon.loss_chunk_rows: element_bytes must be positive");
  return loss_chunk_rows(rows, width, element_bytes, head_trains);
}

int64_t checked_in_flight(int64_t ranks, int64_t stages_per_rank) {
  require(std::min(ranks, stages_per_rank) > 0, "tigon.pipeline_in_flight: all sizes must be positive");
  return pipeline_in_flight(ranks, stages_per_rank);
}

int64_t checked_gather_chunks(int64_t rows, int64_t expert_ranks, int64_t top_k) {
  require(std::min(expert_ranks, top_k) > 0 && rows >= 0, "tigon.token_gather_chunks: a size is too small");
  return token_gather_chunks(rows, expert_ranks, top_k);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<plan_activations>(
      library, "plan_activations(str setup, str batch, int memory_budget) -> (str plan, int peak_bytes)");
  define<plan_gather_policy>(
      library, "plan_gather_policy(str setup, str batch, int memory_budget, str gathered) -> str");
  define<plan_decoding>(library, "plan_decoding(str model, str request, int memory_budget) -> str");
  define<plan_fp8_copies>(library, "plan_fp8_copies(int bytes, int unused_bytes) -> bool");
  define<plan_fp8_runs>(library, "plan_fp8_runs(int[] bytes, int unused_bytes) -> int[]");
  define<plan_search>(library, "plan_search(str job, str layouts, str micro_batches, int count) -> str");

  define<cuda_graph_max_rows>(
      library, "cuda_graph_max_rows(int blocks, float stored_parameters, float active_parameters) -> float");
  define<cuda_graphs_suit_layout>(
      library,
      "cuda_graphs_suit_layout(int pipeline, int tensor, int context, int expert, int shard, "
      "bool gathers_tokens) -> bool");
  define<leaves_sms>(library,
                     "leaves_sms(int pipeline, int sequence_ranks, int expert, int shard, int expert_shard, "
                     "bool on_hopper) -> bool");
  define<gathers_tokens>(
      library, "gathers_tokens(int expert_ranks, int node_ranks, int top_k, bool skips_empty_slots) -> bool");
  define<checked_gather_chunks>(library, "token_gather_chunks(int rows, int expert_ranks, int top_k) -> int");
  define<tensor_parallel_chunks>(library, "tensor_parallel_chunks(int gathered_rows) -> int");
  define<context_parallel_chunks>(library, "context_parallel_chunks(int whole_rows, int heads) -> int");
  define<checked_loss_chunk_rows>(
      library, "loss_chunk_rows(int rows, int width, int element_bytes, bool head_trains) -> int");
  define<last_layer_rows>(library, "last_layer_rows(int rows, int labelled) -> int");
  define<checked_in_flight>(library, "pipeline_in_flight(int ranks, int stages_per_rank) -> int");
  define<pipeline_messages>(library, "pipeline_messages(int ranks, int stages_per_rank) -> int");
}

}  // namespace tigon
