// The experts' MLP, with the permutation of tokens before it and the weighted sum after it:
//   y[t] = residual[t] + sum_k weight[t, k] * down_e(swiglu(gate_up_e(x[t])))
// The routing weight scales the activation rather than the output, so its gradient needs no saved output.
#pragma once

#include "layers/moe/expert_mlp.h"

namespace tigon {

class Experts {
 public:
  // `recipe` names the projections' FP8 recipe, and is empty if they run in x's dtype. With a recipe,
  // `fp8_copies` has an optional FP8 copy of gate_up and of down.
  Experts(const Call& call, const Array& x, const Tensor& weights, const std::vector<Tensor>& plan,
          const SegmentList& parameters, const std::string& recipe = {},
          std::span<const OptionalTensor> fp8_copies = {});
  Experts(const Experts&) = delete;

  struct Forward {
    Array y;
    std::vector<OptionalTensor> saved;  // ExpertMlp::kSavedTensors of them, all absent unless `saves` is set
  };
  Forward forward(const Array& residual, bool saves, bool trains_down);

  struct Backward {
    Array grad_x;
    Tensor grad_weights;
    std::vector<Tensor> deferred;  // with `defers_wgrad`, the WgradOperands of gate_up and then of down
  };
  // This recomputes the activations if nothing was saved. An `addend` is added to x's gradient. With
  // `defers_wgrad`, the two weights' sinks are left to `sum_expert_wgrads`, unless their GEMMs would gain
  // nothing from that. Their operands are then all empty.
  Backward backward(const Array& grad_y, std::span<const OptionalTensor> saved, Sinks& sinks,
                    bool defers_wgrad, const Array& addend = {});

 private:
  const Call& call_;
  Array x_;
  Routing routing_;
  std::unique_ptr<ExpertMlp> mlp_;
};

}  // namespace tigon
