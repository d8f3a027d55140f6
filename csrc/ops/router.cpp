// The operators that route tokens, sort them by expert and lay out their all-to-all. None of them reads
// anything back from the device.
#include "kernels/router/router.h"

#include <torch/csrc/stable/ops.h>

#include "kernels/dispatch_layout/dispatch_layout.h"
#include "layers/moe/routing.h"

namespace tigon {
namespace {

std::tuple<Tensor, Tensor, Tensor> route_forward(const Tensor& logits_in, const OptionalTensor& valid_in,
                                                 int64_t top_k, bool normalize, bool needs_load,
                                                 const OptionalTensor& replayed_in) {
  const Call call("route", logits_in);
  const Array logits = call.input(logits_in, "logits");
  call.require(top_k >= 1 && top_k <= logits.cols, "top_k is ", top_k, ", but must be from 1 to the ",
               logits.cols, " experts");
  // `valid` is a count of rows or a flag for each row. With a single row, both mean the same.
  const bool valid_is_mask = valid_in && valid_in->numel() == logits.rows;
  const auto valid = call.values<int32_t>(valid_in, "valid", valid_is_mask ? logits.rows : 1);
  const auto replayed = call.values<int32_t>(replayed_in, "replayed", logits.rows * top_k);
  const auto experts = call.empty<int32_t>({logits.rows, top_k});
  const auto weights = call.empty<float>({logits.rows, top_k});
  const Array token_loads = needs_load ? call.empty(logits.rows, 2 * logits.cols, DType::f32) : Array{};
  call.launch(RouteForward{logits, valid.data, top_k, normalize, experts.data, weights.data, token_loads,
                           valid_is_mask, replayed.data});
  if (!needs_load) return {experts.tensor(), weights.tensor(), call.nothing()};
  const Array load = call.empty(1, token_loads.cols, DType::f32);
  sum_rows(call, token_loads, {load});
  return {experts.tensor(), weights.tensor(), load.view({2, logits.cols}, {logits.cols, 1})};
}

Tensor route_backward(const Tensor& logits_in, const Tensor& experts_in, const Tensor& weights_in,
                      const Tensor& grad_weights_in, const OptionalTensor& grad_load_in, bool normalize) {
  const Call call("route_backward", logits_in);
  const Array logits = call.input(logits_in, "logits");
  call.require(experts_in.dim() == 2 && experts_in.size(1) > 0, "experts must be [tokens, top_k]");
  const int64_t top_k = experts_in.size(1);
  const auto experts = call.values<int32_t>(experts_in, "experts", logits.rows * top_k);
  const auto weights = call.values<float>(weights_in, "weights", experts.size);
  const auto grad_weights = call.values<float>(grad_weights_in, "grad_weights", experts.size);
  const auto grad_load = call.values<float>(grad_load_in, "grad_load", 2 * logits.cols);
  const Array grad_logits = call.empty(logits.rows, logits.cols, logits.dtype);
  call.launch(RouteBackward{logits, experts.data, weights.data, grad_weights.data,
                            grad_load_in ? grad_load.data + logits.cols : nullptr, top_k, normalize,
                            grad_logits});
  return call.result(grad_logits);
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
