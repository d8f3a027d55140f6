#include "plan/forecast.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "plan/decoding.h"

namespace tigon {
namespace {

constexpr double kWorkspaceBytes = 0.13 * (1 << 30);  // cuBLAS's and the like
constexpr double kLaneElements = 3 << 24;             // train/host_optimizer.py

// Micro-batches whose activations a rank holds at most, as in parallel/pipeline.py.
int64_t in_flight(const Sizes& sizes) {
  const int64_t ranks = sizes.pipeline;
  const int64_t own = sizes.interleaved;
  return own == 1 || ranks == 1 ? ranks : ceil_div(2 * (ranks - 1) + (own - 1) * ranks + 1, own);
}

// With the blocks that the backward pass reaches, which alone keep anything.
StepShape keeping(const Job& job, const Sizes& sizes, StepShape step) {
  if (sizes.pipeline == 1) {
    step.text.recurrent_blocks = step.text.recurrent_blocks * job.method.reached_layers / step.text.blocks;
    step.text.blocks = job.method.reached_layers;
  }
  step.vision.blocks = std::min(step.vision.blocks, job.method.reached_blocks);
  return step;
}

// A pipeline runs a step's micro-batches in rounds of one size, and has buffers for a whole round.
struct Rounds {
  int64_t count = 1;
  int64_t size = 1;
  double bytes = 0;
};

Rounds rounds_of(const Job& job, const Setting& setting) {
  const Sizes& sizes = setting.division->sizes;
  const int64_t turns = ceil_div(job.method.step_units, job.data_ranks(sizes) * setting.micro_batch->units);
  if (sizes.pipeline == 1) return {1, turns};
  const int64_t features = std::max<int64_t>(0, job.method.injected_layers - setting.division->stages[0]);
  const int64_t ends = 2 * sizes.interleaved - (sizes.pipeline == 2 ? 1 : 0) + features;
  const int64_t rows = round_up(ceil_div(setting.micro_batch->largest.tokens, sizes.sharing()), 256);
  const double each = static_cast<double>(ends * (1 + job.method.more_passes)) * rows * job.model.text.width *
                      job.model.element_bytes;
  const int64_t multiple = sizes.interleaved > 1 ? sizes.pipeline : 1;
  const int64_t most = static_cast<int64_t>(job.reserves.pipeline_bytes / each) / multiple * multiple;
  const int64_t count = ceil_div(turns, std::max(sizes.pipeline, most));
  const int64_t size = round_up(std::max(sizes.pipeline, ceil_div(turns, count)), multiple);
  return {ceil_div(turns, size), size, size * each};
}

// One of the pipeline's ranks.
class Rank {
 public:
  Rank(const Job& job, const Setting& setting, const Holdings& holdings, const Rounds& rounds)
      : job_(job),
        sizes_(setting.division->sizes),
        holdings_(holdings),
        offloads_optimizer_(setting.offloads_optimizer),
        turns_(rounds.size),
        typical_(shape_on(job, sizes_, holdings, setting.micro_batch->typical)),
        largest_(keeping(job, sizes_, shape_on(job, sizes_, holdings, setting.micro_batch->largest))) {
    hold_state();
    auto& bytes = result_.bytes;
    bytes[kBuffers] += kWorkspaceBytes + rounds.bytes + holdings.gathering_bytes + holdings.expanded_bytes +
                       (job.cluster.gpus > 1 ? job.reserves.library_bytes : 0);
    room_ = job.cluster.room_bytes - result_.peak_bytes();
    if (job.rollouts.generations > 0) plan_rollouts();
    if (sizes_.expert > 1 && room_ > 0) room_ *= job.reserves.room_with_experts;
  }

  void assume_the_best() {
    result_.gathering = Gathering::once;
    typical_saving_.keeps_states = true;
    const Recompute level = job_.level.value_or(Recompute::layer);
    keep({std::vector(largest_.text.blocks, level), std::vector(largest_.vision.blocks, level),
          request().offloads.value_or(true)});
    extras_ = fp8_extras(INFINITY);
  }

  // As the run itself would.
  void choose() {
    const Pooled& dense = holdings_.dense;
    const Pooled& banks = holdings_.banks;
    const int64_t size = job_.model.element_bytes;
    const Gathered gathered{static_cast<int64_t>((dense.gathered + banks.gathered) * size +
                                                 4 * (dense.scattered + banks.scattered)),
                            sizes_.expert > 1 ? static_cast<int64_t>(dense.in_blocks * size) : 0};
    result_.gathering = choose_gathering(largest_, request(), gathered);
    room_ -= gathered.bytes(result_.gathering);
    result_.bytes[kBuffers] += gathered.bytes(result_.gathering);
    keep(choose_saving(largest_, request()));
    typical_saving_ = choose_saving(keeping(job_, sizes_, typical_), request());
    if (result_.saving.offloads || sum_of_levels(result_.saving) > 0) return;
    extras_ = fp8_extras(room_ - result_.bytes[kActivations]);
    result_.bytes[kFp8] = extras_.bytes;
  }

  // Of the update or of the rollouts, whichever is fuller.
  Forecast memory() const {
    Forecast fuller = result_;
    if (std::accumulate(rollout_bytes_.begin(), rollout_bytes_.end(), 0.0) > result_.peak_bytes())
      fuller.bytes = rollout_bytes_;
    return fuller;
  }

  // Of one micro-batch, and of what a step does once.
  std::pair<Seconds, Seconds> seconds() const {
    const Traffic traffic(job_, sizes_, holdings_, result_.gathering);
    const Seconds busy = pass_seconds(job_, sizes_, holdings_, typical_, typical_saving_, extras_);
    Seconds pass = busy;
    Seconds once{};
    once[kOptimizer] = update_seconds(job_, sizes_, holdings_, extras_, offloads_optimizer_);
    if (job_.cluster.gpus > 1) {
      pass[kCommunication] = traffic.in_pass(typical_, typical_saving_, busy);
      once[kCommunication] = traffic.once_a_step(busy);
      // While the GPU waits for a message, the host catches up.
      pass[kLaunches] = std::max(0.0, busy[kLaunches] - pass[kCommunication] / 3);
    }
    if (typical_saving_.offloads)
      pass[kOffload] = traffic.offloading_activations(typical_, typical_saving_, busy);
    if (offloads_optimizer_)
      once[kOffload] =
          std::max(0.0, traffic.offloading_optimizer(result_.host_bytes, busy) - once[kOptimizer]);
    const Rollouts& rollouts = job_.rollouts;
    pass.add(pass, rollouts.iterations - 1);
    once.add(once, rollouts.iterations * rollouts.mini_batches - 1);
    once[kRollouts] = rollout_seconds_;
    return {pass, once};
  }

 private:
  SavingRequest request() const {
    // Offloading follows one micro-batch at a time.
    return {static_cast<int64_t>(room_), job_.level,
            sizes_.pipeline > 1 ? std::optional(false) : job_.offloads_activations};
  }

  Fp8Extras fp8_extras(double unused_bytes) const {
    const bool waits = job_.cluster.gpus == 1 && !replays(job_, sizes_, typical_.text, holdings_.text);
    return choose_fp8_extras(job_, sizes_, holdings_, typical_.text, unused_bytes, waits ? turns_ : 1);
  }

  void hold_state() {
    auto& bytes = result_.bytes;
    const double size = job_.model.element_bytes;
    const bool has_masters = job_.method.has_masters != 0;
    const double state_size = has_masters ? sizeof(float) : size;
    const double trained = holdings_.trained;
    const double held = holdings_.frozen + trained;
    // A shard is its own master. Any other weight lacks 16 bits of it.
    const double shards =
        holdings_.dense.scattered / sizes_.shard + holdings_.banks.scattered / sizes_.bank_shard;
    const double masters = has_masters ? 2 * trained : 0;
    bytes[kWeights] = held * size + holdings_.quantized_bytes;
    bytes[kGradients] = trained * state_size;
    bytes[kOptimizerState] = 2 * trained * state_size + masters;
    if (!offloads_optimizer_) return;
    const double kinds = has_masters && shards < trained ? 3 : 2;
    result_.host_bytes = (2 * trained + (has_masters ? trained - shards : 0)) * state_size;
    bytes[kOptimizerState] =
        (has_masters ? 2 * shards : 0) + kinds * state_size * std::min(kLaneElements, 3 * trained);
  }

  // As in train/rollouts.py: all weights but the experts' stay whole, and the gradients give way if need be.
  void plan_rollouts() {
    const Rollouts& rollouts = job_.rollouts;
    const int64_t prompts = ceil_div(job_.method.step_units, rollouts.generations * job_.cluster.gpus);
    const Demand demand{prompts,
                        rollouts.generations,
                        prompts * rollouts.prompt_tokens,
                        rollouts.longest_prompt,
                        rollouts.new_tokens,
                        rollouts.most_rows,
                        rollouts.prefill_tokens,
                        sizes_.expert};
    const double whole = holdings_.decoded_with * job_.model.element_bytes;
    const double room = room_ + holdings_.gathering_bytes - whole;
    rollout_bytes_ = result_.bytes;
    rollout_bytes_[kBuffers] += whole - holdings_.gathering_bytes;
    const Decoding decoding = size_decoding(job_.model, demand, room + result_.bytes[kGradients]);
    if (decoding.bytes > room) rollout_bytes_[kGradients] = 0;
    rollout_bytes_[kCache] = decoding.bytes;
    missing_for_rollouts_ = decoding.bytes - room - result_.bytes[kGradients];
    rollout_seconds_ = decoding_seconds(job_, holdings_, demand, decoding);
  }

  void keep(Saving saving) {
    result_.bytes[kActivations] = peak_bytes(largest_, saving);
    result_.missing_bytes = std::max({0.0, result_.bytes[kActivations] - room_, missing_for_rollouts_});
    result_.saving = std::move(saving);
  }

  const Job& job_;
  const Sizes& sizes_;
  const Holdings& holdings_;
  bool offloads_optimizer_;
  int64_t turns_;
  StepShape typical_;
  StepShape largest_;
  double room_ = 0;  // for activations
  Saving typical_saving_;
  Fp8Extras extras_;
  std::array<double, kStores> rollout_bytes_{};
  double missing_for_rollouts_ = 0;
  double rollout_seconds_ = 0;
  Forecast result_;
};

// Units are dealt out by cost, so ranks differ by about one unit's deviation, however many each has.
double waiting_for_the_slowest(const Job& job, const Setting& setting, double pass) {
  const double ranks = job.data_ranks(setting.division->sizes);
  return job.unevenness * std::sqrt(2 * std::log(ranks)) * pass / setting.micro_batch->units;
}

template <class Decide>
Forecast over_ranks(const Job& job, const Setting& setting, const Decide& decide) {
  const Division& division = *setting.division;
  const Rounds rounds = rounds_of(job, setting);
  Forecast result;
  Seconds slowest_pass{};
  Seconds slowest_once{};
  double all_passes = 0;
  double host_bytes = 0;
  for (size_t index = 0; index < division.ranks.size(); ++index) {
    Rank rank(job, setting, division.ranks[index], rounds);
    decide(rank);
    const auto [pass, once] = rank.seconds();
    all_passes += division.counts[index] * pass.total();
    if (pass.total() > slowest_pass.total()) slowest_pass = pass;
    if (once.total() > slowest_once.total()) slowest_once = once;
    const Forecast own = rank.memory();
    host_bytes = std::max(host_bytes, own.host_bytes);
    if (std::pair(own.missing_bytes, own.peak_bytes()) > std::pair(result.missing_bytes, result.peak_bytes()))
      result = own;
  }
  result.host_bytes = host_bytes;
  result.turns = rounds.count * rounds.size;
  result.seconds = slowest_once;
  result.seconds.add(slowest_pass, result.turns);
  result.seconds[kBubble] = rounds.count * (all_passes - slowest_pass.total()) / division.sizes.interleaved;
  result.seconds[kCommunication] += waiting_for_the_slowest(job, setting, slowest_pass.total());
  return result;
}

}  // namespace

StepShape shape_on(const Job& job, const Sizes& sizes, const Holdings& holdings, const Load& load) {
  StepShape model = job.model;
  model.text.blocks = holdings.layers;
  model.text.recurrent_blocks = holdings.recurrent_layers;
  return on_rank(model, load,
                 {holdings.is_first ? 1 : 0, holdings.is_last ? 1 : 0, sizes.sharing(), sizes.tensor,
                  sizes.expert, in_flight(sizes)});
}

Forecast forecast(const Job& job, const Setting& setting) {
  return over_ranks(job, setting, [](Rank& rank) { rank.choose(); });
}

Forecast best_case(const Job& job, const Setting& setting) {
  return over_ranks(job, setting, [](Rank& rank) { rank.assume_the_best(); });
}

}  // namespace tigon
