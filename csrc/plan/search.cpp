#include "plan/search.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <tuple>

#include "core/error.h"
#include "plan/split.h"

namespace tigon {
namespace {

// Margins, as shares of a step's time. Those for parallelism stand for the doubt in what it sends.
constexpr double kForEachParallelism = 0.03;
constexpr double kForSharding = 0.02;
// Hiding the gathers of whole banks takes links that are busy for a third of the step, and never late.
constexpr double kForGatheringExperts = 0.08;
constexpr double kForTies = 0.003;
constexpr double kForOffloading = 0.05;
constexpr double kForRegrouping = 0.02;
constexpr double kForFullMemory = 0.03;

struct Candidate {
  size_t layout = 0;
  Setting setting;
  double score = 0;
};

double margin_of(const Job& job, const Setting& setting) {
  const Sizes& sizes = setting.division->sizes;
  double margin = 1;
  for (const int64_t size : {sizes.pipeline, sizes.tensor, sizes.context})
    margin += size > 1 ? kForEachParallelism : 0;
  margin += std::max(sizes.expert, sizes.shard) > 1 ? kForSharding : 0;
  for (const int64_t size : {sizes.interleaved, sizes.expert, sizes.shard}) margin += size > 1 ? kForTies : 0;
  const bool gathers_experts = (sizes.expert > 1 ? sizes.bank_shard : sizes.shard) > 1;
  margin += job.model.text.experts > 0 && gathers_experts ? kForGatheringExperts : 0;
  margin += setting.offloads_optimizer ? kForOffloading : 0;
  return margin + (setting.micro_batch->units != job.method.asked_units ? kForRegrouping : 0);
}

double score_of(const Job& job, const Setting& setting, const Forecast& forecast) {
  // Up to half of the GPU is no risk.
  const double fullness = std::clamp(2 * forecast.needed_bytes() / job.cluster.room_bytes - 1, 0.0, 1.0);
  // Rollouts fill the memory whatever the micro-batch, so their time must not weigh on its choice.
  const double total = forecast.seconds.total();
  return margin_of(job, setting) * total + kForFullMemory * fullness * (total - forecast.seconds[kRollouts]);
}

// The layout's own, or else the one that evens out the time and the one that evens out the memory.
std::vector<std::vector<int64_t>> splits_of(const Job& job, const Layout& layout, const Inventory& inventory,
                                            const Load& load) {
  const int64_t layers = job.model.text.blocks;
  if (!layout.stages.empty()) return {layout.stages};
  if (layout.pipeline == 1) return {{layers}};
  const auto seconds = [&](int64_t first_place, int64_t end) {
    Holdings holdings;
    for (int64_t place = first_place; place < end; ++place) holdings += inventory.at(place);
    return pass_seconds(job, layout, holdings, shape_on(job, layout, holdings, load), {}, {}).total();
  };
  const double layer = seconds(kFirstLayer, kFirstLayer + layers) / layers;
  const Ends ends{seconds(kTower, kHead) / layer, seconds(kHead, kFirstLayer) / layer};
  std::vector splits{split_layers(layers, layout.pipeline, layout.interleaved, ends),
                     split_layers(layers, layout.pipeline, layout.interleaved, {0.5, 0.5})};
  splits.erase(std::unique(splits.begin(), splits.end()), splits.end());
  return splits;
}

class Search {
 public:
  Search(const Job& job, std::span<const Layout> layouts, std::span<const MicroBatch> micro_batches)
      : job_(job), compares_layouts_(layouts.size() > 1) {
    for (size_t index = 0; index < layouts.size(); ++index) {
      const Inventory inventory(job, layouts[index]);
      for (auto& stages : splits_of(job, layouts[index], inventory, micro_batches.back().typical)) {
        Division& division = divisions_.emplace_back(Division{layouts[index], std::move(stages)});
        division.ranks = inventory.of_ranks(division.stages, division.counts);
        consider(index, division, micro_batches);
      }
    }
    require(leanest_.setting.division != nullptr, "no micro-batch divides the step");
  }

  // Recomputation is the slow part to choose, so it is left out for all that could not win even without it.
  std::vector<Choice> best(size_t count) {
    std::ranges::stable_sort(candidates_, {}, &Candidate::score);
    std::vector<Candidate> kept;
    for (Candidate candidate : candidates_) {
      if (kept.size() == count && candidate.score >= kept.back().score) break;
      const auto twin =
          std::ranges::find_if(kept, [&](const auto& other) { return are_alike(candidate, other); });
      if (twin != kept.end() && candidate.score >= twin->score) continue;
      candidate.score = score_of(job_, candidate.setting, forecast(job_, candidate.setting));
      if (twin == kept.end())
        kept.push_back(candidate);
      else if (candidate.score < twin->score)
        *twin = candidate;
      std::ranges::stable_sort(kept, {}, &Candidate::score);
      kept.resize(std::min(count, kept.size()));
    }
    if (kept.empty()) kept.push_back(leanest_);

    std::vector<Choice> choices;
    choices.reserve(kept.size());
    for (const auto& [layout, setting, score] : kept) {
      choices.push_back({layout, setting.division->stages, setting.micro_batch->units,
                         setting.offloads_optimizer, forecast(job_, setting)});
    }
    return choices;
  }

 private:
  void consider(size_t layout, const Division& division, std::span<const MicroBatch> micro_batches) {
    for (const bool offloads : {false, true}) {
      if (job_.offloads_optimizer.value_or(offloads) != offloads) continue;
      for (const MicroBatch& micro_batch : micro_batches) {
        // Rather than leave some ranks a micro-batch short.
        const bool divides =
            job_.method.step_units % (job_.data_ranks(division.sizes) * micro_batch.units) == 0;
        if (!divides && micro_batches.size() > 1) continue;
        const Setting setting{&division, &micro_batch, offloads};
        const Forecast bound = best_case(job_, setting);
        if (!job_.offloads_optimizer && bound.host_bytes > job_.cluster.host_bytes) break;
        if (bound.missing_bytes < leanest_.score) leanest_ = {layout, setting, bound.missing_bytes};
        if (bound.missing_bytes > 0) break;
        candidates_.push_back({layout, setting, margin_of(job_, setting) * bound.seconds.total()});
      }
    }
  }

  bool are_alike(const Candidate& one, const Candidate& other) const {
    const Sizes& a = one.setting.division->sizes;
    const Sizes& b = other.setting.division->sizes;
    if (!compares_layouts_) return one.setting.micro_batch == other.setting.micro_batch;
    return std::tie(a.pipeline, a.tensor, a.context, a.expert, a.shard) ==
           std::tie(b.pipeline, b.tensor, b.context, b.expert, b.shard);
  }

  const Job& job_;
  bool compares_layouts_;
  std::deque<Division> divisions_;        // Settings point into it.
  std::vector<Candidate> candidates_;     // that fit, each with the least score that it could have
  Candidate leanest_{.score = INFINITY};  // with the bytes that it lacks
};

}  // namespace

std::vector<Choice> search(const Job& job, std::span<const Layout> layouts,
                           std::span<const MicroBatch> micro_batches, size_t count) {
  require(!layouts.empty() && !micro_batches.empty() && count > 0, "there is nothing to search");
  return Search(job, layouts, micro_batches).best(count);
}

}  // namespace tigon
