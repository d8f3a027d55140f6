// The result of `dispatch`, and the moves between tokens and the experts' slots that it describes.
#pragma once

#include "ops/linear/gemm.h"

namespace tigon {

constexpr int kPlanTensors = 5;

std::vector<Tensor> plan_routing(const Call& call, const Tensor& chosen, int64_t first_expert,
                                 int64_t experts);

class Routing {
 public:
  Routing(const Call& call, const std::vector<Tensor>& plan, const Tensor& weights, int64_t tokens);

  int64_t slots() const { return pair_of_slot_.size; }
  Groups groups() const { return {offsets_.data, by_size_.size, by_size_.data}; }
  // Each slot's routing weight, and 0 where it is empty.
  const float* scales() const { return static_cast<const float*>(scales_.data); }

  // The tokens' rows in the slots' order: an index for the products to follow, or else a copy.
  GatheredRows in_slots(const Array& tokens, bool by_index) const;
  // base + the sum of each token's slots, in a fixed order.
  Array to_tokens(const Array& rows, const Array& base) const;
  // The routing weights' gradient, from rows that add up to that of `scales`. It overwrites the first.
  Tensor weights_gradient(const Array& shares) const;

 private:
  const Call& call_;
  int64_t tokens_;
  int64_t top_k_;
  Values<int32_t> offsets_;
  Values<int32_t> slot_of_pair_;
  Values<int32_t> pair_of_slot_;
  Values<int32_t> token_of_slot_;
  Values<int32_t> by_size_;
  Array scales_;
};

}  // namespace tigon
