// Chooses what each block saves for backward, so that a micro-batch fits with the least recomputation.
#pragma once

#include <optional>

#include "plan/memory.h"

namespace tigon {

// The sum of the blocks' recompute levels. It is 0 if no block recomputes a GEMM.
int64_t sum_of_levels(const ActivationPlan& plan);

// A link to the host that nothing else needs, and the memory behind it. Without that memory, it is not used.
struct HostLink {
  double flops_per_byte = 0;  // what the GPU computes while the link copies a byte
  double pinnable_bytes = 0;

  TIGON_FIELDS(flops_per_byte, pinnable_bytes)
};

// The planner chooses the fields that are left empty.
struct ActivationRequest {
  int64_t memory_budget = 0;
  std::optional<Recompute> level;
  std::optional<bool> offloads;
  HostLink host_link;
};

// The mixers' states free the most memory for their cost, and so are dropped first. Next, the first
// layers offload as much as the others' compute hides, and then blocks recompute. Offloading all blocks is
// the last resort. Unless a level is requested it recomputes whole layers, whose inputs alone are small
// enough to be copied while a layer computes. If nothing fits, the result is the plan that needs least.
ActivationPlan choose_activation_plan(const StepShape& step, const ActivationRequest& request);

// How often sharded weights are gathered. Unless that is once a step, each micro-batch reduces gradients.
enum class GatherPolicy : int32_t { each_pass, blocks_once, once };
constexpr Names<3> names_of(GatherPolicy) { return {"each_pass", "blocks_once", "once"}; }

// The memory that weights take if they stay gathered through a step. A size of zero rules that policy out.
struct GatheredBytes {
  int64_t model_bytes = 0;  // with the gradients
  int64_t block_bytes = 0;

  int64_t under(GatherPolicy policy) const {
    return policy == GatherPolicy::once ? model_bytes : policy == GatherPolicy::blocks_once ? block_bytes : 0;
  }

  TIGON_FIELDS(model_bytes, block_bytes)
};

// The whole model stays gathered if that adds no recomputation, and the blocks do if it adds little.
GatherPolicy choose_gather_policy(const StepShape& step, const ActivationRequest& request,
                                  const GatheredBytes& gathered);

}  // namespace tigon
