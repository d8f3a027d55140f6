#include "plan/traffic.h"

#include <algorithm>

namespace tigon {
namespace {

// Shares of the peak that large messages reach.
constexpr double kLinkShare = 0.67;
constexpr double kNetworkShare = 0.85;
constexpr double kHostShare = 0.75;
constexpr double kLatencySeconds = 20e-6;
// What travels beside a kernel still takes some of its multiprocessors and of its bandwidth.
constexpr double kHiddenShare = 0.85;
// The busiest rank's experts, against the mean, under a trained router.
constexpr double kSkew = 0.15;
// FSDP's own copies, for each element.
constexpr double kGatheringMoves = 6;
constexpr double kScatteringMoves = 12;

double exposed(double seconds, double cover) { return seconds - kHiddenShare * std::min(seconds, cover); }

double count_from(const std::vector<Recompute>& levels, Recompute lowest) {
  return std::ranges::count_if(levels, [&](Recompute level) { return level >= lowest; });
}

}  // namespace

// An all-gather or a reduce-scatter of a tensor of `bytes`. Between domains it uses all its members'
// adapters.
double Traffic::ring(Group group, double bytes, double calls) const {
  if (group.size <= 1 || bytes == 0) return 0;
  const Cluster& cluster = job_.cluster;
  const double near = std::max(1.0, cluster.domain / group.stride);
  double rate = kLinkShare * cluster.link_rate;
  if (group.size > near) rate = std::min(rate, near * kNetworkShare * cluster.network_rate);
  return bytes * (group.size - 1) / group.size / rate + calls * kLatencySeconds;
}

// `bytes` leave the rank, spread evenly over the others.
double Traffic::all_to_all(Group group, double bytes, double calls) const {
  if (group.size <= 1) return 0;
  const Cluster& cluster = job_.cluster;
  const double near = std::clamp<double>(cluster.domain / group.stride, 1, group.size);
  const double far_share = (group.size - near) / (group.size - 1);
  return bytes * std::max(far_share / (kNetworkShare * cluster.network_rate),
                          (1 - far_share) / (kLinkShare * cluster.link_rate)) +
         calls * kLatencySeconds;
}

// A row crosses once to each node, and there once to each rank.
double Traffic::experts(const StackShape& text, double transfers) const {
  const int64_t within = std::gcd(sizes_.expert, static_cast<int64_t>(job_.cluster.node));
  const int64_t nodes = sizes_.expert / within;
  const double bytes = transfers * text.rows * text.width * job_.model.element_bytes;
  return all_to_all({nodes, within}, bytes * visits_for_each_row(nodes, text.top_k), transfers) +
         all_to_all({within, 1}, bytes * visits_for_each_row(sizes_.expert, text.top_k), 2 * transfers);
}

double Traffic::shards(double gathers_of_blocks, double gathers_of_rest, double reductions,
                       double cover) const {
  double sending = 0;
  double copied = 0;
  for (const auto& [pooled, group] :
       {std::pair(holdings_.dense, dense_shards()), std::pair(holdings_.banks, bank_shards())}) {
    const double gathered =
        gathers_of_blocks * pooled.in_blocks + gathers_of_rest * (pooled.gathered - pooled.in_blocks);
    const double scattered = reductions * pooled.scattered;
    sending += ring(group, gathered * job_.model.element_bytes + scattered * sizeof(float),
                    holdings_.layers * (gathers_of_blocks + reductions));
    copied += kGatheringMoves * gathered + kScatteringMoves * scattered;
  }
  return exposed(sending, cover) + copied / job_.cluster.memory_rate;
}

double Traffic::in_pass(const StepShape& step, const Saving& saving, const Seconds& busy) const {
  const StackShape& text = step.text;
  const double row_bytes = text.rows * step.element_bytes;
  const double passes = 2 + job_.method.more_passes;
  const double crossings = passes * text.blocks + count_from(saving.text, Recompute::products);
  double seconds = 0;

  const double attending = 1 - static_cast<double>(text.recurrent_blocks) / text.blocks;
  const double splits = 2 * crossings * (attending + (text.experts > 0 ? 0 : 1));
  seconds += ring({sizes_.tensor, 1}, splits * row_bytes * sizes_.tensor * text.width, splits);
  const auto trade = [&](Group group, double blocks, int64_t width) {
    return all_to_all(group, blocks * row_bytes * width * (group.size - 1) / group.size, 2 * blocks);
  };
  seconds += trade({sizes_.context, sizes_.tensor}, crossings * attending,
                   (2 + text.gates_attention) * text.query_width + 2 * text.key_width);
  seconds += trade({sizes_.sharing(), 1}, crossings * (1 - attending),
                   2 * text.recurrent_key_width + 3 * text.recurrent_value_width);

  if (sizes_.expert > 1) {
    const double transfers = 2 * crossings + count_from(saving.text, Recompute::mlp);
    // The first wave's way out and the last one's way back have little to hide behind.
    seconds += exposed(experts(text, transfers), 0.6 * busy[kExperts]);
    if (job_.method.is_balanced == 0) seconds += kSkew * busy[kExperts];
  }
  if (sizes_.pipeline > 1) {
    const double messages = 2.0 * sizes_.interleaved;
    const Group neighbours{2, static_cast<int64_t>(job_.cluster.gpus) / sizes_.pipeline};
    seconds += all_to_all(neighbours, messages * row_bytes * text.width * (passes - 1), messages);
  }
  if (gathering_ != Gathering::once)
    seconds += shards(gathering_ == Gathering::each_pass ? passes : 0, passes, 1, 0.7 * busy.total());
  return seconds;
}

double Traffic::once_a_step(const Seconds& busy) const {
  const double backward = busy.total() * 2 / 3;
  const double whole = gathering_ == Gathering::once ? 1 : 0;
  double seconds = shards(gathering_ == Gathering::each_pass ? 0 : 1, whole, whole, backward);

  const int64_t stage = job_.cluster.gpus / sizes_.pipeline;
  const double gradient_bytes = job_.method.has_masters != 0 ? sizeof(float) : job_.model.element_bytes;
  const auto all_reduce = [&](int64_t stride, double elements) {
    return 2 * ring({stage / stride, stride}, elements * gradient_bytes, holdings_.layers);
  };
  // Shards are added up over their replicas once the backward pass is over.
  seconds += all_reduce(sizes_.tensor * sizes_.shard, holdings_.dense.scattered / sizes_.shard) +
             all_reduce(sizes_.expert * sizes_.bank_shard, holdings_.banks.scattered / sizes_.bank_shard);
  const double unsharded =
      all_reduce(sizes_.tensor, holdings_.dense.whole) + all_reduce(sizes_.expert, holdings_.banks.whole);
  return seconds + exposed(unsharded, sizes_.pipeline == 1 ? backward : 0);
}

double Traffic::offloading_activations(const StepShape& step, const Saving& saving,
                                       const Seconds& busy) const {
  double bytes = 0;
  for (const Recompute level : saving.text) bytes += kept_bytes(step.text, step.element_bytes, level);
  for (const Recompute level : saving.vision) bytes += kept_bytes(step.vision, step.element_bytes, level);
  // The copy engines take nothing from the kernels. Forward is the shorter pass.
  const double one_way = bytes / (kHostShare * job_.cluster.host_rate);
  return std::max(0.0, one_way - busy.total() / 4) + std::max(0.0, one_way - busy.total() * 3 / 4);
}

double Traffic::offloading_optimizer(double bytes, const Seconds& busy) const {
  const double seconds = bytes / (kHostShare * job_.cluster.host_rate);
  // Alone, the next forward pass starts behind the update.
  return seconds - (job_.cluster.gpus == 1 ? std::min(seconds / 2, busy.total() / 4) : 0);
}

}  // namespace tigon
