// The operators that route tokens, sort them by expert and lay out their all-to-all. None of them reads
// anything back from the device.
#include "layers/moe/router.h"

#include <torch/csrc/stable/ops.h>

#include "kernels/dispatch_layout/dispatch_layout.h"
#include "layers/moe/routing.h"

namespace tigon {
namespace {

std::tuple<Tensor, Tensor, Tensor> route_forward(const Tensor& logits, const OptionalTensor& valid,
                                                 int64_t top_k, bool normalize, bool needs_load,
                                                 const OptionalTensor& replayed) {
  const Call call("route", logits);
  const Routes routes =
      route(call, call.input(logits, "logits"), valid, top_k, normalize, needs_load, replayed);
  return {routes.chosen, routes.weights, routes.load ? *routes.load : call.nothing()};
}

Tensor route_backward(const Tensor& logits, const Tensor& experts, const Tensor& weights,
                      const Tensor& grad_weights, const OptionalTensor& grad_load, bool normalize) {
  const Call call("route_backward", logits);
  return call.result(route_gradient(call, call.input(logits, "logits"), experts, weights, grad_weights,
                                    grad_load, normalize));
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> sort_by_expert(const Tensor& chosen, int64_t first_expert,
                                                                  int64_t experts) {
  const auto plan = plan_routing(Call("sort_by_expert", chosen), chosen, first_expert, experts);
  return {plan[0], plan[1], plan[2], plan[3], plan[4]};
}

// Returns each token's send slots, each send slot's token and routing, and the remainder chunk's counts for
// each rank. kernels/dispatch_layout/dispatch_layout.h has the definitions.
std::tuple<Tensor, Tensor, Tensor, Tensor> dispatch_layout(const Tensor& chosen_in, const Tensor& weights_in,
                                                           int64_t first_expert, int64_t experts,
                                                           int64_t ranks, int64_t own_rank,
                                                           int64_t fixed_slots, int64_t max_fixed_choices) {
  const Call call("dispatch_layout", chosen_in);
  call.require(chosen_in.dim() == 2 && chosen_in.size(1) > 0, "the chosen experts must be [tokens, top_k]");
  call.require(experts > 0 && own_rank >= 0 && own_rank < ranks && fixed_slots >= 0,
               "experts must be positive, own_rank one of the ranks, and fixed_slots not negative");
  const int64_t tokens = chosen_in.size(0);
  const auto chosen = call.values<int32_t>(chosen_in, "the chosen experts");
  const auto weights = call.values<float>(weights_in, "the routing weights", chosen.size);
  const DispatchShape shape{chosen.data, tokens,   chosen_in.size(1), first_expert,     experts,
                            ranks,       own_rank, fixed_slots,       max_fixed_choices};
  const auto buckets = call.empty<int32_t>({tokens, ranks});
  call.launch(BucketTokens{shape, buckets.data});
  const auto sorted = sort_by_expert(buckets.tensor(), 0, 2 * ranks);
  const auto offsets = call.values<int32_t>(std::get<0>(sorted), "offsets");
  const auto slots_of_token = call.values<int32_t>(std::get<1>(sorted), "slots");

  const auto token_of_slot = call.empty<int32_t>({shape.max_send_slots()});
  const auto routing = call.empty<float>({shape.max_send_slots(), 2 * shape.top_k});
  torch::stable::fill_(token_of_slot.tensor(), -1);
  fill_zero(routing.tensor());
  const Array partial_counts = call.empty(tokens, 2 * ranks, DType::f32);
  call.launch(AssignSendSlots{shape, weights.data, offsets.data, slots_of_token.data, token_of_slot.data,
                              routing.data, static_cast<float*>(partial_counts.data)});
  const Array counts = call.empty(1, partial_counts.cols, DType::f32);
  sum_rows(call, partial_counts, {counts});
  return {slots_of_token.tensor(), token_of_slot.tensor(), routing.tensor(), counts.view({ranks, 2}, {2, 1})};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<dispatch_layout>(
      library,
      "dispatch_layout(Tensor chosen, Tensor weights, int first_expert, int experts, int ranks, "
      "int own_rank, int fixed_slots, int max_fixed_choices) -> (Tensor, Tensor, Tensor, Tensor)");
  define<route_forward>(library,
                        "route_forward(Tensor logits, Tensor? valid, int top_k, bool normalize, bool "
                        "needs_load, Tensor? replayed) -> (Tensor, Tensor, Tensor)");
  define<route_backward>(library,
                         "route_backward(Tensor logits, Tensor experts, Tensor weights, Tensor grad_weights, "
                         "Tensor? grad_load, bool normalize) -> Tensor");
  define<sort_by_expert>(library,
                         "sort_by_expert(Tensor chosen, int first_expert, int experts) -> (Tensor, Tensor, "
                         "Tensor, Tensor, Tensor)");
}

}  // namespace tigon
