#include "plan/time/communication.h"

#include <algorithm>

#include "plan/rules.h"

namespace tigon {
namespace {

// The shares of the peak bandwidth that large messages reach.
constexpr double kLinkShare = 0.67;
constexpr double kNetworkShare = 0.85;
constexpr double kLatencySeconds = 20e-6;
// Under a trained router, the busiest rank's experts get this share more tokens than the mean.
constexpr double kSkew = 0.15;
// The bytes that FSDP's own copies move for each element.
constexpr double kGatherCopyBytes = 6;
constexpr double kScatterCopyBytes = 12;

double count_from(const std::vector<Recompute>& levels, Recompute lowest) {
  return std::ranges::count_if(levels, [&](Recompute level) { return level >= lowest; });
}

}  // namespace

// Kernels that run beside a collective have only the SMs that it does not hold.
double Communication::exposed(double seconds, double cover) const {
  const double free_share = std::max(0.0, 1 - job_.reserves.nccl_sms / job_.cluster.sms);
  return seconds - std::min(free_share * seconds, cover);
}

// Of an exchange in chunks, the first chunk's way there and the last one's way back overlap with nothing.
double Communication::exposed_in_chunks(double seconds, double chunks, double cover) const {
  const double overlapped = (chunks - 1) / chunks;
  return seconds / chunks + exposed(overlapped * seconds, overlapped * cover);
}

// An all-gather or a reduce-scatter of `bytes`. Between domains it uses the NICs of all the group's ranks.
double Communication::ring(Group group, double bytes, double calls) const {
  if (group.size <= 1 || bytes == 0) return 0;
  const Cluster& cluster = job_.cluster;
  const double near = std::max(1.0, cluster.domain / group.stride);
  double rate = kLinkShare * cluster.link_bandwidth;
  if (group.size > near) rate = std::min(rate, near * kNetworkShare * cluster.network_bandwidth);
  return bytes * (group.size - 1) / group.size / rate + calls * kLatencySeconds;
}

// `bytes` leave the rank, spread evenly over the others.
double Communication::all_to_all(Group group, double bytes, double calls) const {
  if (group.size <= 1) return 0;
  const Cluster& cluster = job_.cluster;
  const double near = std::clamp<double>(cluster.domain / group.stride, 1, group.size);
  const double far_share = (group.size - near) / (group.size - 1);
  return bytes * std::max(far_share / (kNetworkShare * cluster.network_bandwidth),
                          (1 - far_share) / (kLinkShare * cluster.link_bandwidth)) +
         calls * kLatencySeconds;
}

double Communication::token_dispatch(const StackShape& text, double transfers, double cover) const {
  const double bytes = transfers * text.rows * text.width * job_.model.element_bytes;
  if (text.gather_chunks > 0) {
    const double seconds = ring({layout_.expert, 1}, bytes * layout_.expert, transfers * text.gather_chunks);
    return exposed_in_chunks(seconds, text.gather_chunks, cover);
  }
  // A token is sent once to each node, and from there once to each rank.
  const int64_t within = std::gcd(layout_.expert, static_cast<int64_t>(job_.cluster.gpus_per_node));
  const int64_t nodes = layout_.expert / within;
  const double seconds =
      all_to_all({nodes, within}, bytes * destinations_per_token(nodes, text.top_k), transfers) +
      all_to_all({within, 1}, bytes * destinations_per_token(layout_.expert, text.top_k), 2 * transfers);
  // The first chunk's dispatch and the last chunk's combine have little compute to overlap with.
  return exposed(seconds, 0.6 * cover);
}

double Communication::fsdp(double gathers_of_blocks, double gathers_of_rest, double reductions,
                           double cover) const {
  double sending = 0;
  double copied = 0;
  for (const auto& [synced, group] :
       {std::pair(parameters_.dense, dense_shards()), std::pair(parameters_.experts, expert_shards())}) {
    const double gathered =
        gathers_of_blocks * synced.in_blocks + gathers_of_rest * (synced.gathered - synced.in_blocks);
    const double scattered = reductions * synced.scattered;
    sending += ring(group, gathered * job_.model.element_bytes + scattered * sizeof(float),
                    parameters_.layers * (gathers_of_blocks + reductions));
    copied += kGatherCopyBytes * gathered + kScatterCopyBytes * scattered;
  }
  return exposed(sending, cover) + copied / job_.cluster.memory_bandwidth;
}

// The GEMMs that torch runs have fewer SMs for the whole pass. On Hopper those are the wgrads and the head's.
double Communication::sm_margin(const Seconds& busy) const {
  const bool on_hopper = job_.model.on_hopper();
  if (!leaves_sms(layout_.pipeline, layout_.sequence_ranks(), layout_.expert, layout_.shard,
                  layout_.expert_shard, on_hopper))
    return 0;
  const double margin = std::min(job_.reserves.nccl_sms, job_.cluster.sms / 2);
  return (busy[kDense] / (on_hopper ? 3 : 1) + busy[kLoss]) * margin / (job_.cluster.sms - margin);
}

double Communication::in_pass(const StepShape& step, const ActivationPlan& plan, const Seconds& busy) const {
  const StackShape& text = step.text;
  const double row_bytes = text.rows * step.element_bytes;
  const double passes = 2 + job_.method.extra_forward_passes;
  const double crossings = passes * text.blocks + count_from(plan.text, Recompute::products);
  double seconds = sm_margin(busy);

  const double attention_share = 1 - static_cast<double>(text.recurrent_blocks) / text.blocks;
  const double splits = 2 * crossings * (text.experts > 0 ? 1 : 2);
  const double row_chunks = tensor_parallel_chunks(text.rows * layout_.tensor);
  seconds += exposed_in_chunks(
      ring({layout_.tensor, 1}, splits * row_bytes * layout_.tensor * text.width, splits * row_chunks),
      row_chunks, busy[kDense]);

  const auto heads_all_to_all = [&](Group group, double blocks, int64_t width) {
    return all_to_all(group, blocks * row_bytes * width * (group.size - 1) / group.size, 2 * blocks);
  };
  const Group context{layout_.context, layout_.tensor};
  const int64_t heads = std::max<int64_t>(1, text.heads / layout_.sequence_ranks());
  const int64_t attended_width = (text.gates_attention ? 3 : 2) * text.query_width + 2 * text.key_width;
  seconds +=
      exposed_in_chunks(heads_all_to_all(context, crossings * attention_share, attended_width),
                        std::min(heads, context_parallel_chunks(text.rows * layout_.sequence_ranks(), heads)),
                        busy[kAttention]);
  const double recurrences = crossings * (1 - attention_share);
  seconds += heads_all_to_all(context, recurrences, text.convolved_width() + 2 * text.recurrent_value_width) +
             heads_all_to_all({layout_.tensor, 1}, recurrences, text.convolved_width());

  if (layout_.expert > 1) {
    seconds += token_dispatch(text, 2 * crossings + count_from(plan.text, Recompute::mlp), busy[kExperts]);
    if (!job_.method.is_balanced) seconds += kSkew * busy[kExperts];
  }
  if (layout_.pipeline > 1) {
    const double messages = 2.0 * layout_.stages_per_rank;
    const Group neighbours{2, static_cast<int64_t>(job_.cluster.gpus) / layout_.pipeline};
    seconds += all_to_all(neighbours, messages * row_bytes * text.width * (passes - 1), messages);
  }
  if (gather_policy_ != GatherPolicy::once)
    seconds += fsdp(gather_policy_ == GatherPolicy::each_pass ? passes : 0, passes, 1, 0.7 * busy.total());
  return seconds;
}

double Communication::once_a_step(const Seconds& busy) const {
  const double backward = busy.total() * 2 / 3;
  const double once = gather_policy_ == GatherPolicy::once ? 1 : 0;
  double seconds = fsdp(gather_policy_ == GatherPolicy::each_pass ? 0 : 1, once, once, backward);

  const int64_t stage = job_.cluster.gpus / layout_.pipeline;
  const double gradient_bytes = job_.optimizer.gradient;
  const auto all_reduce = [&](int64_t stride, double elements) {
    return 2 * ring({stage / stride, stride}, elements * gradient_bytes, parameters_.layers);
  };
  // Shards' gradients are all-reduced over their replicas once the backward pass is over.
  seconds +=
      all_reduce(layout_.tensor * layout_.shard, parameters_.dense.scattered / layout_.shard) +
      all_reduce(layout_.expert * layout_.expert_shard, parameters_.experts.scattered / layout_.expert_shard);
  const double unsharded = all_reduce(layout_.tensor, parameters_.dense.replicated) +
                           all_reduce(layout_.expert, parameters_.experts.replicated);
  return seconds + exposed(unsharded, layout_.pipeline == 1 ? backward : 0);
}

double Communication::offloading_activations(const StepShape& step, const ActivationPlan& plan,
                                             const Seconds& busy) const {
  double bytes = 0;
  for (const Recompute level : plan.text) bytes += saved_bytes(step.text, step.element_bytes, level);
  for (const Recompute level : plan.vision) bytes += saved_bytes(step.vision, step.element_bytes, level);
  // The copy engines take nothing from the kernels. Forward is the shorter pass.
  const double one_way = bytes / (kHostShare * job_.cluster.host_bandwidth);
  return std::max(0.0, one_way - busy.total() / 4) + std::max(0.0, one_way - busy.total() * 3 / 4);
}

double Communication::offloading_optimizer(double bytes, const Seconds& busy) const {
  const double seconds = bytes / (kHostShare * job_.cluster.host_bandwidth);
  // The next forward pass overlaps with the update.
  return seconds - std::min(seconds / 2, busy.total() / 4);
}

}  // namespace tigon
