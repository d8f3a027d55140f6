// The result of `sort_by_expert`, and the permutation between token order and expert order that it describes.
#pragma once

#include "layers/linear/gemm.h"

namespace tigon {

constexpr int kPlanTensors = 5;

// Sorts the tokens by expert. The plan's tensors are the outputs of SortByExpert, in the order of its fields.
std::vector<Tensor> plan_routing(const Call& call, const Tensor& chosen, int64_t first_expert,
                                 int64_t experts);

// Puts the tokens' rows in slot order, either as an index that the GEMMs gather by or as a copy.
GatheredRows permute(const Call& call, const Array& tokens, const Values<int32_t>& token_of_slot,
                     bool by_index);

class Routing {
 public:
  Routing(const Call& call, const std::vector<Tensor>& plan, const Tensor& weights, int64_t tokens);

  int64_t slots() const { return pair_of_slot_.size; }
  Groups groups() const { return {offsets_.data, by_size_.size, by_size_.data}; }
  const Values<int32_t>& offsets() const { return offsets_; }
  // Returns each slot's routing weight, which is 0 for an empty slot.
  const float* scales() const { return static_cast<const float*>(scales_.data); }

  GatheredRows permute(const Array& tokens, bool by_index) const {
    return tigon::permute(call_, tokens, token_of_slot_, by_index);
  }
  // Returns base plus the sum of each token's slots, added in a fixed order.
  Array unpermute(const Array& rows, const Array& base) const;
  // Returns the routing weights' gradient. The rows of `partials` add up to the gradient of `scales`.
  Tensor weights_gradient(const Array& partials) const;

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
