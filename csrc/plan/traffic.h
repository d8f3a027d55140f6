// How long a rank waits for other ranks and for host memory. Of all this, only the host's bus was measured.
#pragma once

#include "plan/compute.h"
#include "plan/saving.h"

namespace tigon {

class Traffic {
 public:
  Traffic(const Job& job, const Sizes& sizes, const Holdings& holdings, Gathering gathering)
      : job_(job), sizes_(sizes), holdings_(holdings), gathering_(gathering) {}

  // For one micro-batch, whose kernels take `busy`.
  double in_pass(const StepShape& step, const Saving& saving, const Seconds& busy) const;
  double once_a_step(const Seconds& busy) const;

  double offloading_activations(const StepShape& step, const Saving& saving, const Seconds& busy) const;
  double offloading_optimizer(double bytes, const Seconds& busy) const;

 private:
  // Every `stride`-th rank, `size` of them.
  struct Group {
    int64_t size;
    int64_t stride;
  };

  Group dense_shards() const { return {sizes_.shard, sizes_.tensor}; }
  Group bank_shards() const { return {sizes_.bank_shard, sizes_.expert}; }

  double ring(Group group, double bytes, double calls) const;
  double all_to_all(Group group, double bytes, double calls) const;
  double experts(const StackShape& text, double transfers) const;
  double shards(double gathers_of_blocks, double gathers_of_rest, double reductions, double cover) const;

  const Job& job_;
  const Sizes& sizes_;
  const Holdings& holdings_;
  Gathering gathering_;
};

}  // namespace tigon
