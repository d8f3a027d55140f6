// The route and dispatch stages. Neither reads anything back from the device.
#include "kernels/router/router.h"

#include <torch/csrc/stable/ops.h>

#include "kernels/address/address.h"
#include "ops/moe/routing.h"

namespace tigon {
namespace {

std::tuple<Tensor, Tensor, Tensor> route_forward(const Tensor& logits_in, const OptionalTensor& live_in,
                                                 int64_t top_k, bool normalize, bool needs_load,
                                                 const OptionalTensor& replayed_in) {
  const Call call("route", logits_in);
  const Array logits = call.input(logits_in, "logits");
  call.require(top_k >= 1 && top_k <= logits.cols, "top_k is ", top_k, ", but must be from 1 to the ",
               logits.cols, " experts");
  // For one row, a count and a flag mean the same.
  const bool live_by_row = live_in && live_in->numel() == logits.rows;
  const auto live = call.values<int32_t>(live_in, "live", live_by_row ? logits.rows : 1);
  const auto replayed = call.values<int32_t>(replayed_in, "replayed", logits.rows * top_k);
  const auto experts = call.empty<int32_t>({logits.rows, top_k});
  const auto weights = call.empty<float>({logits.rows, top_k});
  const Array shares = needs_load ? call.empty(logits.rows, 2 * logits.cols, DType::f32) : Array{};
  call.launch(RouteForward{logits, live.data, top_k, normalize, experts.data, weights.data, shares,
                           live_by_row, replayed.data});
  if (!needs_load) return {experts.tensor(), weights.tensor(), call.nothing()};
  const Array load = call.empty(1, shares.cols, DType::f32);
  sum_rows(call, shares, {load});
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

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> dispatch(const Tensor& chosen, int64_t first_expert,
                                                            int64_t experts) {
  const auto plan = plan_routing(Call("dispatch", chosen), chosen, first_expert, experts);
  return {plan[0], plan[1], plan[2], plan[3], plan[4]};
}

// Returns each visit's seat, each seat's token and ticket, and the tallies' sums. See kernels/address.
std::tuple<Tensor, Tensor, Tensor, Tensor> address(const Tensor& chosen_in, const Tensor& weights_in,
                                                   int64_t first_expert, int64_t experts, int64_t peers,
                                                   int64_t own, int64_t lead, int64_t light) {
  const Call call("address", chosen_in);
  call.require(chosen_in.dim() == 2 && chosen_in.size(1) > 0, "the chosen experts must be [tokens, top_k]");
  call.require(experts > 0 && own >= 0 && own < peers && lead >= 0,
               "experts must be positive, own one of the peers, and lead not negative");
  const int64_t tokens = chosen_in.size(0);
  const auto chosen = call.values<int32_t>(chosen_in, "the chosen experts");
  const auto weights = call.values<float>(weights_in, "the routing weights", chosen.size);
  const Visits visits{chosen.data, tokens, chosen_in.size(1), first_expert, experts, peers, own, lead, light};
  const auto parcels = call.empty<int32_t>({tokens, peers});
  call.launch(Address{visits, parcels.data});
  const auto sorted = dispatch(parcels.tensor(), 0, 2 * peers);
  const auto offsets = call.values<int32_t>(std::get<0>(sorted), "offsets");
  const auto seat_of_visit = call.values<int32_t>(std::get<1>(sorted), "slots");

  const auto token_of_seat = call.empty<int32_t>({visits.most_seats()});
  const auto tickets = call.empty<float>({visits.most_seats(), 2 * visits.top_k});
  torch::stable::fill_(token_of_seat.tensor(), -1);
  fill_zero(tickets.tensor());
  const Array tallies = call.empty(tokens, 2 * peers, DType::f32);
  call.launch(Seat{visits, weights.data, offsets.data, seat_of_visit.data, token_of_seat.data, tickets.data,
                   static_cast<float*>(tallies.data)});
  const Array counts = call.empty(1, tallies.cols, DType::f32);
  sum_rows(call, tallies, {counts});
  return {seat_of_visit.tensor(), token_of_seat.tensor(), tickets.tensor(), counts.view({peers, 2}, {2, 1})};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<address>(library,
                  "address(Tensor chosen, Tensor weights, int first_expert, int experts, int peers, int own, "
                  "int lead, int light) -> (Tensor, Tensor, Tensor, Tensor)");
  define<route_forward>(library,
                        "route_forward(Tensor logits, Tensor? live, int top_k, bool normalize, bool "
                        "needs_load, Tensor? replayed) -> (Tensor, Tensor, Tensor)");
  define<route_backward>(library,
                         "route_backward(Tensor logits, Tensor experts, Tensor weights, Tensor grad_weights, "
                         "Tensor? grad_load, bool normalize) -> Tensor");
  define<dispatch>(
      library,
      "dispatch(Tensor chosen, int first_expert, int experts) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace tigon
