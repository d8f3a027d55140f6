// GRPO's loss on the tokens' log-probabilities. Its gradient is made with it.
#include "kernels/policy/policy.h"

#include "ops/call.h"

namespace tigon {
namespace {

// Returns each completion's figures, and the gradient of the sum of their losses.
std::tuple<Tensor, Tensor> policy_loss(const Tensor& log_probs_in, const Tensor& entropy_in,
                                       const Tensor& old_in, const Tensor& drawn_in,
                                       const OptionalTensor& reference_in, const Tensor& weights_in,
                                       const OptionalTensor& corrections_in, const Tensor& starts_in,
                                       const Tensor& advantages_in, const std::vector<double>& numbers,
                                       bool by_sequence) {
  const Call call("policy_loss", log_probs_in);
  call.require(numbers.size() == 5,
               "settings must be both clips, the dual clip, and KL's and entropy's weights");
  const auto number = [&](size_t index) { return static_cast<float>(numbers[index]); };
  const auto log_probs = call.values<float>(log_probs_in, "log_probs");
  const int64_t tokens = log_probs.size;
  const auto entropy = call.values<float>(entropy_in, "entropy", tokens);
  const auto old = call.values<float>(old_in, "old", tokens);
  const auto drawn = call.values<float>(drawn_in, "drawn", tokens);
  const auto reference = call.values<float>(reference_in, "reference", tokens);
  const auto weights = call.values<float>(weights_in, "weights", tokens);
  const auto corrections = call.values<float>(corrections_in, "corrections", tokens);
  const auto advantages = call.values<float>(advantages_in, "advantages");
  const auto cu_seqlens = call.values<int32_t>(starts_in, "cu_seqlens", advantages.size + 1);
  const auto figures = call.empty<float>({advantages.size, kPolicyFigures});
  const auto gradient = call.empty<float>({tokens});
  call.launch(PolicyLoss{.settings = {number(0), number(1), number(2), number(3), number(4), by_sequence},
                         .cu_seqlens = cu_seqlens.data,
                         .sequences = advantages.size,
                         .tokens = tokens,
                         .advantages = advantages.data,
                         .log_probs = log_probs.data,
                         .entropy = entropy.data,
                         .old = old.data,
                         .drawn = drawn.data,
                         .reference = reference.data,
                         .weights = weights.data,
                         .corrections = corrections.data,
                         .figures = figures.data,
                         .grad_log_probs = gradient.data});
  return {figures.tensor(), gradient.tensor()};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<policy_loss>(
      library,
      "policy_loss(Tensor log_probs, Tensor entropy, Tensor old, Tensor drawn, Tensor? reference, "
      "Tensor weights, Tensor? corrections, Tensor cu_seqlens, Tensor advantages, float[] settings, "
      "bool by_sequence) -> (Tensor, Tensor)");
}

}  // namespace tigon
