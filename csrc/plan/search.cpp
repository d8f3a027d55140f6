#include "plan/search.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <tuple>

#include "core/error.h"
#include "plan/pipeline_split.h"

namespace tigon {
namespace {

// Margins, as shares of a step's time. Those for parallelism reflect that its communication is not measured.
constexpr double kParallelismMargin = 0.03;
constexpr double kShardingMargin = 0.02;
// Interleaving multiplies a pipeline's messages, and a late one stalls every rank after it.
constexpr double kInterleavingMargin = 0.02;
// To hide the gathers of all expert weights, links must be busy for a third of the step, and never late.
constexpr double kExpertGatherMargin = 0.08;
constexpr double kTieMargin = 0.003;
constexpr double kOffloadMargin = 0.05;
constexpr double kRegroupMargin = 0.02;
constexpr double kFullMemoryMargin = 0.03;

struct Candidate {
  size_t layout_index = 0;
  Setting setting;
  double score = 0;
};

double margin_of(const Job& job, const Setting& setting) {
  const Layout& layout = setting.partition->layout;
  double margin = 1;
  for (const int64_t size : {layout.pipeline, layout.tensor, layout.context})
    margin += size > 1 ? kParallelismMargin : 0;
  margin += std::max(layout.expert, layout.shard) > 1 ? kShardingMargin : 0;
  margin += layout.stages_per_rank > 1 ? kInterleavingMargin : 0;
  for (const int64_t size : {layout.expert, layout.shard}) margin += size > 1 ? kTieMargin : 0;
  const bool gathers_experts = (layout.expert > 1 ? layout.expert_shard : layout.shard) > 1;
  margin += job.model.text.experts > 0 && gathers_experts ? kExpertGatherMargin : 0;
  margin += setting.offloads_optimizer ? kOffloadMargin : 0;
  return margin + (setting.micro_batch->size != job.requested_micro_batch ? kRegroupMargin : 0);
}

double score_of(const Job& job, const Setting& setting, const Estimate& estimate) {
  // Up to half of the GPU is no risk.
  const double fullness = std::clamp(2 * estimate.needed_bytes() / job.cluster.memory_budget - 1, 0.0, 1.0);
  // Rollouts fill the memory whatever the micro-batch, so their time must not weigh on its choice.
  const double total = estimate.seconds.total();
  return margin_of(job, setting) * total +
         kFullMemoryMargin * fullness * (total - estimate.seconds[kRollouts]);
}

// The layout's own split, or else the one that balances time and the one that balances memory.
std::vector<std::vector<int64_t>> splits_of(const Job& job, const Layout& layout, const ParameterTable& table,
                                            const BatchShape& batch) {
  const int64_t layers = job.model.text.blocks;
  if (!layout.stages.empty()) return {layout.stages};
  if (layout.pipeline == 1) return {{layers}};
  const auto seconds = [&](int64_t first, int64_t end) {
    RankParameters parameters;
    for (int64_t location = first; location < end; ++location) parameters += table.at(location);
    return pass_seconds(job, layout, parameters, shape_on(job, layout, parameters, batch), {}, {}).total();
  };
  const double layer = seconds(kFirstLayer, kFirstLayer + layers) / layers;
  const EndCosts ends{seconds(kTower, kHead) / layer, seconds(kHead, kFirstLayer) / layer};
  std::vector splits{split_layers(layers, layout.pipeline, layout.stages_per_rank, ends),
                     split_layers(layers, layout.pipeline, layout.stages_per_rank, {0.5, 0.5})};
  splits.erase(std::unique(splits.begin(), splits.end()), splits.end());
  return splits;
}

class Search {
 public:
  Search(const Job& job, std::span<const Layout> layouts, std::span<const MicroBatch> micro_batches)
      : job_(job), compares_layouts_(layouts.size() > 1) {
    for (size_t index = 0; index < layouts.size(); ++index) {
      const ParameterTable table(job, layouts[index]);
      for (auto& stages : splits_of(job, layouts[index], table, micro_batches.back().typical)) {
        Partition& partition = partitions_.emplace_back(Partition{layouts[index]});
        partition.layout.stages = std::move(stages);
        partition.ranks = table.of_ranks(partition.layout.stages, partition.counts);
        consider(index, partition, micro_batches);
      }
    }
    require(leanest_.setting.partition != nullptr, "no micro-batch divides the step");
  }

  // Choosing recomputation is slow, so it is skipped for candidates that could not win even without any.
  std::vector<Choice> best(size_t count) {
    std::ranges::stable_sort(candidates_, {}, &Candidate::score);
    std::vector<Candidate> kept;
    for (Candidate candidate : candidates_) {
      if (kept.size() == count && candidate.score >= kept.back().score) break;
      const auto similar =
          std::ranges::find_if(kept, [&](const auto& other) { return are_alike(candidate, other); });
      if (similar != kept.end() && candidate.score >= similar->score) continue;
      candidate.score = score_of(job_, candidate.setting, estimate(job_, candidate.setting));
      if (similar == kept.end())
        kept.push_back(candidate);
      else if (candidate.score < similar->score)
        *similar = candidate;
      std::ranges::stable_sort(kept, {}, &Candidate::score);
      kept.resize(std::min(count, kept.size()));
    }
    if (kept.empty()) kept.push_back(leanest_);

    std::vector<Choice> choices;
    choices.reserve(kept.size());
    for (const auto& [layout_index, setting, score] : kept) {
      choices.push_back({layout_index, setting.partition->layout.stages, setting.micro_batch->size,
                         setting.offloads_optimizer, estimate(job_, setting)});
    }
    return choices;
  }

 private:
  void consider(size_t layout_index, const Partition& partition, std::span<const MicroBatch> micro_batches) {
    for (const bool offloads : {false, true}) {
      if (job_.offloads_optimizer.value_or(offloads) != offloads) continue;
      for (const MicroBatch& micro_batch : micro_batches) {
        // A size that leaves some ranks a micro-batch short is tried only if there is no other.
        const bool divides = job_.global_batch % (job_.data_ranks(partition.layout) * micro_batch.size) == 0;
        if (!divides && micro_batches.size() > 1) continue;
        const Setting setting{&partition, &micro_batch, offloads};
        const Estimate bound = best_case(job_, setting);
        if (!job_.offloads_optimizer && bound.host_bytes > job_.cluster.host_bytes) break;
        if (bound.missing_bytes < leanest_.score) leanest_ = {layout_index, setting, bound.missing_bytes};
        if (bound.missing_bytes > 0) break;
        candidates_.push_back({layout_index, setting, margin_of(job_, setting) * bound.seconds.total()});
      }
    }
  }

  bool are_alike(const Candidate& one, const Candidate& other) const {
    const Layout& a = one.setting.partition->layout;
    const Layout& b = other.setting.partition->layout;
    if (!compares_layouts_) return one.setting.micro_batch == other.setting.micro_batch;
    return std::tie(a.pipeline, a.tensor, a.context, a.expert, a.shard) ==
           std::tie(b.pipeline, b.tensor, b.context, b.expert, b.shard);
  }

  const Job& job_;
  bool compares_layouts_;
  std::deque<Partition> partitions_;      // Settings point into it.
  std::vector<Candidate> candidates_;     // those that fit, each with a lower bound on its score
  Candidate leanest_{.score = INFINITY};  // Its score is the bytes that it lacks.
};

}  // namespace

std::vector<Choice> search(const Job& job, std::span<const Layout> layouts,
                           std::span<const MicroBatch> micro_batches, size_t count) {
  require(!layouts.empty() && !micro_batches.empty() && count > 0, "there is nothing to search");
  return Search(job, layouts, micro_batches).best(count);
}

}  // namespace tigon
