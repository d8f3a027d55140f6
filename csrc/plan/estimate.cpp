#include "plan/estimate.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "plan/decoding.h"
#include "plan/rules.h"

namespace tigon {
namespace {

constexpr double kWorkspaceBytes = 0.13 * (1 << 30);  // cuBLAS's and the like

// Drops the blocks that the backward pass does not reach, since they save no activations.
StepShape backward_part(const Job& job, const Layout& layout, StepShape step) {
  if (layout.pipeline == 1) {
    step.text.recurrent_blocks = step.text.recurrent_blocks * job.method.backward_layers / step.text.blocks;
    step.text.blocks = job.method.backward_layers;
  }
  step.vision.blocks = std::min(step.vision.blocks, job.method.backward_vision_blocks);
  return step;
}

int64_t micro_batches_of(const Job& job, const Setting& setting) {
  return ceil_div(job.global_batch, job.data_ranks(setting.partition->layout) * setting.micro_batch->size);
}

// The buffers for a pipeline's messages. The first stage's are the largest, with the most deepstack features.
double message_bytes(const Job& job, const Setting& setting) {
  const Layout& layout = setting.partition->layout;
  if (layout.pipeline == 1) return 0;
  const int64_t features = std::max<int64_t>(0, job.method.deepstack_layers - layout.stages[0]);
  const int64_t rows = ceil_div(setting.micro_batch->largest.tokens, layout.sequence_ranks());
  return pipeline_messages(layout.pipeline, layout.stages_per_rank) * (1 + features) *
         (1 + job.method.extra_forward_passes) * rows * job.model.text.width * job.model.element_bytes;
}

// Estimates one of the pipeline's ranks.
class RankEstimator {
 public:
  RankEstimator(const Job& job, const Setting& setting, const RankParameters& parameters)
      : job_(job),
        layout_(setting.partition->layout),
        parameters_(parameters),
        offloads_optimizer_(setting.offloads_optimizer),
        micro_batches_(micro_batches_of(job, setting)),
        typical_(shape_on(job, layout_, parameters, setting.micro_batch->typical)),
        largest_(
            backward_part(job, layout_, shape_on(job, layout_, parameters, setting.micro_batch->largest))) {
    count_state();
    auto& bytes = result_.bytes;
    bytes[kBuffers] += kWorkspaceBytes + message_bytes(job, setting) + parameters.gather_buffer_bytes +
                       parameters.dequantized_bytes + (job.cluster.gpus > 1 ? job.reserves.nccl_bytes : 0);
    activation_budget_ = job.cluster.memory_budget - result_.bytes.total();
    if (job.rollouts.generations > 0) plan_rollouts();
    if (layout_.expert > 1 && activation_budget_ > 0) activation_budget_ *= job.reserves.expert_budget_share;
  }

  void assume_the_best() {
    result_.gather_policy = GatherPolicy::once;
    typical_plan_.saves_states = true;
    leave_slower_in_bf16([] { return true; });
    const Recompute level = job_.recompute.value_or(Recompute::layer);
    adopt({std::vector(largest_.text.blocks, level), std::vector(largest_.vision.blocks, level),
           request().offloads.value_or(true)});
    fp8_cache_ = fp8_cache(INFINITY);
  }

  // Makes the choices that the run itself would make.
  void choose() {
    const SyncedElements& dense = parameters_.dense;
    const SyncedElements& experts = parameters_.experts;
    const int64_t size = job_.model.element_bytes;
    const GatheredBytes gathered{static_cast<int64_t>((dense.gathered + experts.gathered) * size +
                                                      4 * (dense.scattered + experts.scattered)),
                                 layout_.expert > 1 ? static_cast<int64_t>(dense.in_blocks * size) : 0};
    result_.gather_policy = choose_gather_policy(largest_, request(), gathered);
    activation_budget_ -= gathered.under(result_.gather_policy);
    result_.bytes[kBuffers] += gathered.under(result_.gather_policy);
    leave_slower_in_bf16(
        [&] { return fp8_cache_beside(choose_activation_plan(largest_, request())).has_copies; });
    adopt(choose_activation_plan(largest_, request()));
    typical_plan_ = choose_activation_plan(backward_part(job_, layout_, typical_), request());
    const ActivationPlan& plan = result_.activations;
    result_.host_bytes += plan.early_offload.host_bytes;
    fp8_cache_ = fp8_cache_beside(plan);
    result_.bytes[kFp8] = fp8_cache_.bytes;
  }

  // The memory of training or of the rollouts, whichever needs more.
  Estimate memory() const {
    Estimate fuller = result_;
    if (rollout_bytes_.total() > result_.bytes.total()) {
      fuller.bytes = rollout_bytes_;
      fuller.state_bytes = 0;
    }
    return fuller;
  }

  // The time of one micro-batch, and the time of what a step does only once.
  std::pair<Seconds, Seconds> seconds() const {
    const Communication communication(job_, layout_, parameters_, result_.gather_policy);
    const Seconds busy = pass_seconds(job_, layout_, parameters_, typical_, typical_plan_, fp8_cache_);
    Seconds pass = busy;
    Seconds once{};
    once[kOptimizer] = update_seconds(job_, parameters_, fp8_cache_, offloads_optimizer_);
    if (job_.cluster.gpus > 1) {
      pass[kCommunication] = communication.in_pass(typical_, typical_plan_, busy);
      once[kCommunication] = communication.once_a_step(busy);
      // While the GPU waits for a message, the host catches up.
      pass[kLaunches] = std::max(0.0, busy[kLaunches] - pass[kCommunication] / 3);
    }
    if (typical_plan_.offloads)
      pass[kOffload] = communication.offloading_activations(typical_, typical_plan_, busy);
    if (offloads_optimizer_)
      once[kOffload] =
          std::max(0.0, communication.offloading_optimizer(result_.host_bytes, busy) - once[kOptimizer]);
    const Rollouts& rollouts = job_.rollouts;
    pass.add(pass, rollouts.iterations - 1);
    once.add(once, rollouts.iterations * rollouts.mini_batches - 1);
    once[kRollouts] = rollout_seconds_;
    return {pass, once};
  }

 private:
  ActivationRequest request() const {
    const Cluster& cluster = job_.cluster;
    const bool is_link_idle = cluster.gpus == 1 && !offloads_optimizer_;
    const HostLink link{cluster.flops / (kHostShare * cluster.host_bandwidth),
                        is_link_idle ? cluster.host_bytes : 0};
    // Offloading handles one micro-batch at a time, and a pipeline has several in flight.
    return {static_cast<int64_t>(activation_budget_), job_.recompute,
            layout_.pipeline > 1 ? std::optional(false) : job_.offloads_activations, link};
  }

  Fp8Cache fp8_cache(double unused_bytes) const {
    const bool may_defer =
        job_.cluster.gpus == 1 && !uses_cuda_graphs(job_, layout_, typical_.text, parameters_.text);
    return choose_fp8_cache(layout_, parameters_, typical_.text, unused_bytes,
                            may_defer ? micro_batches_ : 1);
  }

  Fp8Cache fp8_cache_beside(const ActivationPlan& plan) const {
    if (!largest_.text.is_fp8() || plan.offloads || plan.early_offload.blocks > 0 || sum_of_levels(plan) > 0)
      return {};
    return fp8_cache(activation_budget_ - static_cast<double>(peak_bytes(largest_, plan)));
  }

  // As in a run, the experts go first, because without them the projections' copies may fit.
  template <class HasCopies>
  void leave_slower_in_bf16(const HasCopies& find_has_copies) {
    StackShape& text = largest_.text;
    if (!text.is_fp8() || text.emulates_fp8) return;
    bool has_copies = find_has_copies();
    const int64_t mlp_tokens = text.rows * (text.experts > 0 ? layout_.expert : layout_.tensor);
    if (text.mlp_in_fp8 && !job_.mlp_break_even.is_reached(mlp_tokens, has_copies)) {
      text.mlp_in_fp8 = typical_.text.mlp_in_fp8 = false;
      if (text.experts > 0) has_copies = find_has_copies();
    }
    if (!job_.mixer_break_even.is_reached(text.rows * layout_.tensor, has_copies))
      text.mixer_in_fp8 = typical_.text.mixer_in_fp8 = false;
  }

  void count_state() {
    auto& bytes = result_.bytes;
    const OptimizerSize& optimizer = job_.optimizer;
    const double trained = parameters_.trained;
    bytes[kWeights] = (parameters_.frozen + trained) * job_.model.element_bytes + parameters_.quantized_bytes;
    bytes[kGradients] = trained * optimizer.gradient;
    bytes[kOptimizerState] = trained * (optimizer.moments + optimizer.master);
    if (!offloads_optimizer_) return;
    // An FSDP shard is stored in fp32 and is its own master weight, so those bits stay on the device.
    const double shards =
        parameters_.dense.scattered / layout_.shard + parameters_.experts.scattered / layout_.expert_shard;
    result_.host_bytes = trained * optimizer.moments + (trained - shards) * optimizer.offloaded_master;
    const double staged_elements = optimizer.offload_streams * std::min(optimizer.page_elements, trained);
    bytes[kOptimizerState] =
        shards * optimizer.master +
        staged_elements * (optimizer.moments + (shards < trained ? optimizer.offloaded_master : 0));
  }

  // During rollouts all weights but the experts' stay gathered, and the gradients are freed if need be.
  void plan_rollouts() {
    const Rollouts& rollouts = job_.rollouts;
    const int64_t prompts = ceil_div(job_.global_batch, rollouts.generations * job_.cluster.gpus);
    const DecodeRequest request{prompts,
                                rollouts.generations,
                                prompts * rollouts.prompt_tokens,
                                rollouts.max_prompt_tokens,
                                rollouts.max_new_tokens,
                                rollouts.max_rows,
                                rollouts.prefill_tokens,
                                layout_.expert};
    const double gathered_bytes = parameters_.gathered_for_rollouts * job_.model.element_bytes;
    const double memory_budget = activation_budget_ + parameters_.gather_buffer_bytes - gathered_bytes;
    rollout_bytes_ = result_.bytes;
    rollout_bytes_[kBuffers] += gathered_bytes - parameters_.gather_buffer_bytes;
    const DecodePlan decoding = size_decoding(job_.model, request, memory_budget + result_.bytes[kGradients]);
    if (decoding.bytes > memory_budget) rollout_bytes_[kGradients] = 0;
    rollout_bytes_[kKvCache] = decoding.bytes;
    missing_for_rollouts_ = decoding.bytes - memory_budget - result_.bytes[kGradients];
    rollout_seconds_ = decoding_seconds(job_, parameters_, request, decoding);
  }

  void adopt(ActivationPlan plan) {
    result_.bytes[kActivations] = peak_bytes(largest_, plan);
    result_.missing_bytes =
        std::max({0.0, result_.bytes[kActivations] - activation_budget_, missing_for_rollouts_});
    result_.activations = plan;
    plan.saves_states = plan.saves_inputs = false;
    result_.state_bytes = result_.bytes[kActivations] - peak_bytes(largest_, plan);
  }

  const Job& job_;
  const Layout& layout_;
  const RankParameters& parameters_;
  bool offloads_optimizer_;
  int64_t micro_batches_;
  StepShape typical_;
  StepShape largest_;
  double activation_budget_ = 0;
  ActivationPlan typical_plan_;
  Fp8Cache fp8_cache_;
  Bytes rollout_bytes_{};
  double missing_for_rollouts_ = 0;
  double rollout_seconds_ = 0;
  Estimate result_;
};

// Samples are balanced by cost, so ranks differ by about one sample's deviation, however many each has.
double waiting_for_the_slowest(const Job& job, const Setting& setting, double pass) {
  const double ranks = job.data_ranks(setting.partition->layout);
  return job.length_variation * std::sqrt(2 * std::log(ranks)) * pass / setting.micro_batch->size;
}

template <class Decide>
Estimate over_ranks(const Job& job, const Setting& setting, const Decide& decide) {
  const Partition& partition = *setting.partition;
  const Layout& layout = partition.layout;
  Estimate result;
  Seconds slowest_pass{};
  Seconds slowest_once{};
  double all_passes = 0;
  double host_bytes = 0;
  for (size_t index = 0; index < partition.ranks.size(); ++index) {
    RankEstimator rank(job, setting, partition.ranks[index]);
    decide(rank);
    const auto [pass, once] = rank.seconds();
    all_passes += partition.counts[index] * pass.total();
    if (pass.total() > slowest_pass.total()) slowest_pass = pass;
    if (once.total() > slowest_once.total()) slowest_once = once;
    const Estimate own = rank.memory();
    host_bytes = std::max(host_bytes, own.host_bytes);
    if (std::pair(own.missing_bytes, own.bytes.total()) >
        std::pair(result.missing_bytes, result.bytes.total()))
      result = own;
  }
  result.host_bytes = host_bytes;
  result.micro_batches = micro_batches_of(job, setting);
  result.seconds = slowest_once;
  result.seconds.add(slowest_pass, result.micro_batches);
  const int64_t empty_slots =
      pipeline_empty_slots(result.micro_batches, layout.pipeline, layout.stages_per_rank);
  result.seconds[kBubble] = (all_passes + (empty_slots - 1) * slowest_pass.total()) / layout.stages_per_rank;
  result.seconds[kCommunication] += waiting_for_the_slowest(job, setting, slowest_pass.total());
  return result;
}

}  // namespace

StepShape shape_on(const Job& job, const Layout& layout, const RankParameters& parameters,
                   const BatchShape& batch) {
  StepShape model = job.model;
  model.text.blocks = parameters.layers;
  model.text.recurrent_blocks = parameters.recurrent_layers;
  return shape_on_rank(
      model, batch,
      {parameters.is_first, parameters.is_last, layout.sequence_ranks(), layout.tensor, layout.expert,
       pipeline_in_flight(layout.pipeline, layout.stages_per_rank), job.gathers_tokens(layout)});
}

Estimate estimate(const Job& job, const Setting& setting) {
  return over_ranks(job, setting, [](RankEstimator& rank) { rank.choose(); });
}

Estimate best_case(const Job& job, const Setting& setting) {
  return over_ranks(job, setting, [](RankEstimator& rank) { rank.assume_the_best(); });
}

}  // namespace tigon
