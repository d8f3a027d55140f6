// How long a rank waits for other ranks and for host memory. Only the copies to the host were measured.
#pragma once

#include "plan/activation_plan.h"
#include "plan/time/compute.h"

namespace tigon {

// The share of its peak bandwidth that the link to the host sustains.
constexpr double kHostShare = 0.75;

class Communication {
 public:
  Communication(const Job& job, const Layout& layout, const RankParameters& parameters,
                GatherPolicy gather_policy)
      : job_(job), layout_(layout), parameters_(parameters), gather_policy_(gather_policy) {}

  // Each returns the seconds that compute does not hide. `busy` is the time of one micro-batch's kernels.
  double in_pass(const StepShape& step, const ActivationPlan& plan, const Seconds& busy) const;
  double once_a_step(const Seconds& busy) const;

  double offloading_activations(const StepShape& step, const ActivationPlan& plan, const Seconds& busy) const;
  double offloading_optimizer(double bytes, const Seconds& busy) const;

 private:
  // A group of `size` ranks, which lie `stride` apart.
  struct Group {
    int64_t size;
    int64_t stride;
  };

  Group dense_shards() const { return {layout_.shard, layout_.tensor}; }
  Group expert_shards() const { return {layout_.expert_shard, layout_.expert}; }

  double exposed(double seconds, double cover) const;
  double exposed_in_chunks(double seconds, double chunks, double cover) const;
  double sm_margin(const Seconds& busy) const;
  double ring(Group group, double bytes, double calls) const;
  double all_to_all(Group group, double bytes, double calls) const;
  double token_dispatch(const StackShape& text, double transfers, double cover) const;
  double fsdp(double gathers_of_blocks, double gathers_of_rest, double reductions, double cover) const;

  const Job& job_;
  const Layout& layout_;
  const RankParameters& parameters_;
  GatherPolicy gather_policy_;
};

}  // namespace tigon
