#include "layers/moe/routing.h"

#include <climits>

#include "kernels/expert_sort/expert_sort.h"
#include "kernels/gather/gather.h"
#include "kernels/router/router.h"

namespace tigon {
namespace {

Matrix column(void* values, int64_t count) { return {values, DType::f32, count, 1, 1}; }

}  // namespace

std::vector<Tensor> plan_routing(const Call& call, const Tensor& chosen_in, int64_t first_expert,
                                 int64_t experts) {
  call.require(chosen_in.dim() == 2 && chosen_in.size(1) > 0, "the chosen experts must be [tokens, top_k]");
  call.require(experts >= 1 && experts <= kMaxLocalExperts, "there are ", experts,
               " experts, but one device takes 1 to ", kMaxLocalExperts);
  const auto chosen = call.values<int32_t>(chosen_in, "the chosen experts");
  const int64_t slots = slots_for(chosen.size, experts);
  call.require(slots <= INT_MAX / 2, chosen.size, " routed rows are too many for one micro-batch");
  const auto offsets = call.empty<int32_t>({experts + 1});
  const auto slot_of_pair = call.empty<int32_t>({chosen_in.size(0), chosen_in.size(1)});
  const auto pair_of_slot = call.empty<int32_t>({slots});
  const auto token_of_slot = call.empty<int32_t>({slots});
  const auto by_size = call.empty<int32_t>({experts});
  const auto scratch = call.empty<int32_t>({kMaxSortChunks, experts});
  call.launch(SortByExpert{chosen.data, chosen.size, chosen_in.size(1), first_expert, experts, offsets.data,
                           slot_of_pair.data, pair_of_slot.data, token_of_slot.data, by_size.data,
                           scratch.data});
  return {offsets.tensor(), slot_of_pair.tensor(), pair_of_slot.tensor(), token_of_slot.tensor(),
          by_size.tensor()};
}

GatheredRows permute(const Call& call, const Array& tokens, const Values<int32_t>& token_of_slot,
                     bool by_index) {
  if (by_index) return {tokens, token_of_slot.data, token_of_slot.size};
  const Array out = call.empty(token_of_slot.size, tokens.cols, tokens.dtype);
  call.launch(GatherRows{.source = tokens, .index = token_of_slot.data, .out = out});
  return {out};
}

Routing::Routing(const Call& call, const std::vector<Tensor>& plan, const Tensor& weights_in, int64_t tokens)
    : call_(call), tokens_(tokens) {
  call.require(plan.size() == kPlanTensors && plan[0].numel() >= 2 && plan[1].dim() == 2,
               "plan must be what tigon.sort_by_expert returned");
  top_k_ = plan[1].size(1);
  offsets_ = call.values<int32_t>(plan[0], "the plan's offsets");
  slot_of_pair_ = call.values<int32_t>(plan[1], "the chosen experts", tokens * top_k_);
  by_size_ = call.values<int32_t>(plan[4], "the plan's order", offsets_.size - 1);
  // A caller that knows how many pairs chose a local expert may have cut off the slots that stay empty.
  pair_of_slot_ = call.values<int32_t>(plan[2], "the plan's pairs");
  call.require(slots() % kGroupAlignment == 0 && slots() >= slots_for(0, by_size_.size) &&
                   slots() <= slots_for(tokens * top_k_, by_size_.size),
               "the plan has ", slots(), " slots, which do not suit these tokens and experts");
  token_of_slot_ = call.values<int32_t>(plan[3], "the plan's tokens", slots());
  const auto weights = call.values<float>(weights_in, "the routing weights", tokens * top_k_);
  scales_ = call.empty(slots(), 1, DType::f32);
  call.launch(
      GatherRows{.source = column(weights.data, weights.size), .index = pair_of_slot_.data, .out = scales_});
}

Array Routing::unpermute(const Array& rows, const Array& base) const {
  Array out = call_.empty(tokens_, rows.cols, base.owner ? base.dtype : rows.dtype);
  call_.launch(
      GatherRows{.source = rows, .index = slot_of_pair_.data, .fan_in = top_k_, .base = base, .out = out});
  return out;
}

Tensor Routing::weights_gradient(const Array& partials) const {
  const auto gradient = call_.empty<float>({tokens_, top_k_});
  call_.launch(RoutingWeightsGradient{partials, slot_of_pair_.data, gradient.size, gradient.data});
  return gradient.tensor();
}

}  // namespace tigon
