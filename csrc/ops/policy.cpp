// GRPO's loss on the tokens' log-probabilities. The forward pass also computes the gradient.
#include "kernels/policy/policy.h"

#include "layers/call.h"

namespace tigon {
namespace {

// Returns each completion's metrics, and the gradient of the sum of their losses.
std::tuple<Tensor, Tensor> policy_loss(const Tensor& log_probs_in, const Tensor& entropy_in,
                                       const Tensor& old_in, const Tensor& sampled_in,
                                       const OptionalTensor& reference_in, const Tensor& weights_in,
                                       const OptionalTensor& corrections_in, const Tensor& cu_seqlens_in,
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
  const auto sampled = call.values<float>(sampled_in, "sampled", tokens);
  const auto reference = call.values<float>(reference_in, "reference", tokens);
  const auto weights = call.values<float>(weights_in, "weights", tokens);
  const auto corrections = call.values<float>(corrections_in, "corrections", tokens);
  const auto advantages = call.values<float>(advantages_in, "advantages");
  const auto cu_seqlens = call.values<int32_t>(cu_seqlens_in, "cu_seqlens", advantages.size + 1);
  const auto metrics = call.empty<float>({advantages.size, kPolicyMetrics});
  const auto gradient = call.empty<float>({tokens});
  call.launch(PolicyLoss{.settings = {number(0), number(1), number(2), number(3), number(4), by_sequence},
                         .cu_seqlens = cu_seqlens.data,
                         .sequences = advantages.size,
                         .tokens = tokens,
                         .advantages = advantages.data,
                         .log_probs = log_probs.data,
                         .entropy = entropy.data,
                         .old = old.data,
                         .sampled = sampled.data,
                         .reference = reference.data,
                         .weights = weights.data,
                         .corrections = corrections.data,
                         .metrics = metrics.data,
                         .grad_log_probs = gradient.data});
  return {metrics.tensor(), gradient.tensor()};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<policy_loss>(
      library,
      "policy_loss(Tensor log_probs, Tensor entropy, Tensor old, Tensor sampled, Tensor? reference, "
      "Tensor weights, Tensor? corrections, Tensor cu_seqlens, Tensor advantages, float[] settings, "
      "bool by_sequence) -> (Tensor, Tensor)");
}

}  // namespace tigon
