#include "layers/moe/experts.h"

#include <algorithm>

namespace tigon {

Experts::Experts(const Call& call, const Array& x, const Tensor& weights, const std::vector<Tensor>& plan,
                 const SegmentList& parameters, const std::string& recipe,
                 std::span<const OptionalTensor> fp8_copies)
    : call_(call), x_(x), routing_(call, plan, weights, x.rows) {
  const auto segments = parameters.expert_weights(call, routing_.groups().count, x.cols, x.dtype);
  mlp_ = recipe.empty() ? ExpertMlp::unquantized(call, x, routing_, segments)
                        : ExpertMlp::in_fp8(call, x, routing_, segments, recipe, fp8_copies);
}

Experts::Forward Experts::forward(const Array& residual, bool saves, bool trains_down) {
  auto [rows, saved] = mlp_->forward(saves, trains_down);
  return {routing_.unpermute(rows, residual), {saved.begin(), saved.end()}};
}

Experts::Backward Experts::backward(const Array& grad_y, std::span<const OptionalTensor> saved, Sinks& sinks,
                                    bool defers_wgrad, const Array& addend) {
  ExpertMlp::Saved tensors;
  call_.require(saved.empty() || saved.size() == tensors.size(),
                "saved must be what the forward pass returned after y");
  std::ranges::copy(saved, tensors.begin());
  const ExpertMlp::Backward mlp = mlp_->backward(call_.cast(grad_y, x_.dtype), tensors, sinks, defers_wgrad);
  Backward result{routing_.unpermute(mlp.grad_rows, addend), routing_.weights_gradient(mlp.grad_scales)};
  if (!defers_wgrad) return result;
  for (const WgradOperands& operands : mlp.deferred) {
    for (const OptionalTensor& tensor : {operands.gradient, operands.gradient_amax, operands.input})
      result.deferred.push_back(tensor ? *tensor : call_.nothing());
  }
  return result;
}

}  // namespace tigon
