#include "layers/moe/router.h"

#include "kernels/router/router.h"
#include "layers/sinks.h"

namespace tigon {

Routes route(const Call& call, const Array& logits, const OptionalTensor& valid_in, int64_t top_k,
             bool normalize, bool needs_load, const OptionalTensor& replayed_in) {
  call.require(top_k >= 1 && top_k <= logits.cols, "top_k is ", top_k, ", but must be from 1 to the ",
               logits.cols, " experts");
  const bool valid_is_mask = valid_in && valid_in->numel() == logits.rows;
  const auto valid = call.values<int32_t>(valid_in, "valid", valid_is_mask ? logits.rows : 1);
  const auto replayed = call.values<int32_t>(replayed_in, "replayed", logits.rows * top_k);
  const auto experts = call.empty<int32_t>({logits.rows, top_k});
  const auto weights = call.empty<float>({logits.rows, top_k});
  const Array token_loads = needs_load ? call.empty(logits.rows, 2 * logits.cols, DType::f32) : Array{};
  call.launch(RouteForward{logits, valid.data, top_k, normalize, experts.data, weights.data, token_loads,
                           valid_is_mask, replayed.data});
  if (!needs_load) return {experts.tensor(), weights.tensor()};
  const Array load = call.empty(1, token_loads.cols, DType::f32);
  sum_rows(call, token_loads, {load});
  return {experts.tensor(), weights.tensor(), load.view({2, logits.cols}, {logits.cols, 1})};
}

Array route_gradient(const Call& call, const Array& logits, const Tensor& experts_in,
                     const Tensor& weights_in, const Tensor& grad_weights_in,
                     const OptionalTensor& grad_load_in, bool normalize) {
  call.require(experts_in.dim() == 2 && experts_in.size(1) > 0, "experts must be [tokens, top_k]");
  const int64_t top_k = experts_in.size(1);
  const auto experts = call.values<int32_t>(experts_in, "experts", logits.rows * top_k);
  const auto weights = call.values<float>(weights_in, "weights", experts.size);
  const auto grad_weights = call.values<float>(grad_weights_in, "grad_weights", experts.size);
  const auto grad_load = call.values<float>(grad_load_in, "grad_load", 2 * logits.cols);
  Array grad_logits = call.empty(logits.rows, logits.cols, logits.dtype);
  call.launch(RouteBackward{logits, experts.data, weights.data, grad_weights.data,
                            grad_load_in ? grad_load.data + logits.cols : nullptr, top_k, normalize,
                            grad_logits});
  return grad_logits;
}

}  // namespace tigon
