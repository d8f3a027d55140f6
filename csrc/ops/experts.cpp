// The experts as operators of their own, for expert parallelism, wrapped modules and decoding.
#include "layers/moe/experts.h"

#include "kernels/decode_experts/decode_experts.h"
#include "kernels/gather/gather.h"
#include "layers/moe/deferred_wgrad.h"

namespace tigon {
namespace {

// Returns y, followed by the tensors for the backward pass, which are empty unless `saves` is set.
std::vector<Tensor> experts_forward(const Tensor& x_in, const OptionalTensor& residual, const Tensor& weights,
                                    const std::vector<Tensor>& plan,
                                    const std::vector<OptionalTensor>& parameters,
                                    const std::vector<double>& lora, const std::string& recipe,
                                    const std::vector<OptionalTensor>& fp8_copies, bool saves,
                                    bool trains_down) {
  const Call call("experts", x_in);
  const Array x = call.input(x_in, "x");
  Experts experts(call, x, weights, plan, {parameters, lora}, recipe, fp8_copies);
  const auto [y, saved] =
      experts.forward(call.input(residual, "residual", x.rows, x.cols), saves, trains_down);
  std::vector results{call.result(y)};
  for (const OptionalTensor& tensor : saved) results.push_back(tensor ? *tensor : call.nothing());
  return results;
}

// Returns the gradients of x and of the routing weights, followed by the deferred wgrad GEMMs' operands.
// They are a tuple because torch cannot trace an operator that both mutates and returns a list.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> experts_backward(
    const Tensor& grad_y, const Tensor& x_in, const std::vector<OptionalTensor>& saved, const Tensor& weights,
    const std::vector<Tensor>& plan, const std::vector<OptionalTensor>& parameters,
    const std::vector<double>& lora, const std::string& recipe, const std::vector<OptionalTensor>& fp8_copies,
    const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes, bool defers_wgrad) {
  const Call call("experts_backward", grad_y);
  const Array x = call.input(x_in, "x");
  Experts experts(call, x, weights, plan, {parameters, lora}, recipe, fp8_copies);
  Sinks sinks(call, tensors, modes);
  auto [grad_x, grad_weights, deferred] =
      experts.backward(call.input(grad_y, "grad_y", x.rows, x.cols), saved, sinks, defers_wgrad);
  while (deferred.size() < 6) deferred.push_back(call.nothing());
  return {call.result(grad_x), grad_weights, deferred[0], deferred[1],
          deferred[2],         deferred[3],  deferred[4], deferred[5]};
}

// `fields` has those of a DeferredWgrad for each backward pass.
void experts_wgrad(const std::vector<OptionalTensor>& fields, const Tensor& by_size, const Tensor& sink,
                   bool accumulate) {
  constexpr size_t kFields = 6;
  const Call call("experts_wgrad", sink);
  call.require(sink.dim() == 3 && sink.size(0) > 0 && !fields.empty() && fields.size() % kFields == 0,
               "it takes the gradient of an expert weight, and ", kFields, " tensors for each backward pass");
  std::vector<DeferredWgrad> terms;
  for (auto term = fields.begin(); term != fields.end(); term += kFields) {
    call.require(term[0] && term[1] && term[2], "a term needs its offsets, gradient and input");
    terms.push_back({*term[0], *term[1], *term[2], term[3], term[4], term[5]});
  }
  sum_expert_wgrads(call, terms, call.values<int32_t>(by_size, "the plan's order", sink.size(0)),
                    {call.output(sink, "the sink"), accumulate});
}

#ifdef TIGON_WITH_CUDA
Array run_decode_experts(const Call& call, DecodeExperts op, const Array& residual) {
  constexpr int64_t kWords = sizeof(ExpertWorkItem) / sizeof(int32_t);
  const Array activated = call.empty(op.pairs(), op.down.cols, op.x.dtype);
  const Array rows = call.empty(op.pairs(), op.x.cols, op.x.dtype);
  const auto indices = call.empty<int32_t>({2 * op.pairs() + 1 + kWords * op.max_work_items()});
  op.activated = activated;
  op.rows = rows;
  op.row_of_pair = indices.data;
  op.sorted_pairs = op.row_of_pair + op.pairs();
  op.work_item_count = op.sorted_pairs + op.pairs();
  op.work_items = reinterpret_cast<ExpertWorkItem*>(op.work_item_count + 1);
  run(op, *call.gpu());
  Array y = call.empty(op.x.rows, op.x.cols, residual.owner ? residual.dtype : op.x.dtype);
  call.launch(
      GatherRows{.source = rows, .index = op.row_of_pair, .fan_in = op.top_k, .base = residual, .out = y});
  return y;
}
#endif

// Runs the experts for one decoding step. The tokens chose among `all_experts`, and the weights hold the
// experts from `first_expert` on.
Tensor experts_step(const Tensor& x_in, const OptionalTensor& residual_in, const Tensor& chosen_in,
                    const Tensor& weights_in, int64_t first_expert, [[maybe_unused]] int64_t all_experts,
                    const std::vector<OptionalTensor>& parameters, const std::vector<double>& lora) {
  const Call call("experts_step", x_in);
  const SegmentList expert_weights{parameters, lora};
  call.require(expert_weights.count(call) == 2 && parameters[0] && parameters[0]->dim() == 3 &&
                   parameters[0]->size(0) > 0,
               "the weights must be gate_up and down, each with a matrix for every expert");
  const int64_t count = parameters[0]->size(0);
  const Array x = call.input(x_in, "x");
  const Array residual = call.input(residual_in, "residual", x.rows, x.cols);
#ifdef TIGON_WITH_CUDA
  call.require(chosen_in.dim() == 2 && chosen_in.size(1) > 0, "the chosen experts must be [tokens, top_k]");
  const auto chosen = call.values<int32_t>(chosen_in, "the chosen experts", x.rows * chosen_in.size(1));
  const auto weights = call.values<float>(weights_in, "the routing weights", chosen.size);
  if (call.gpu() != nullptr && expert_weights.is_plain(0) && expert_weights.is_plain(1)) {
    const auto [gate_up, down] = expert_weights.expert_weights(call, count, x.cols, x.dtype);
    const DecodeExperts op{x,     chosen.data,    weights.data, chosen_in.size(1), first_expert,
                           count, gate_up.weight, down.weight};
    if (prefers_decode_kernel(op, all_experts)) return call.result(run_decode_experts(call, op, residual));
  }
#endif
  Experts experts(call, x, weights_in, plan_routing(call, chosen_in, first_expert, count), expert_weights);
  return call.result(experts.forward(residual, /*saves=*/false, /*trains_down=*/false).y);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<experts_forward>(
      library,
      "experts_forward(Tensor x, Tensor? residual, Tensor weights, Tensor[] plan, Tensor?[] parameters, "
      "float[] lora, str recipe, Tensor?[] fp8_copies, bool saves, bool trains_down) -> Tensor[]");
  define<experts_backward>(
      library,
      "experts_backward(Tensor grad_y, Tensor x, Tensor?[] saved, Tensor weights, Tensor[] plan, "
      "Tensor?[] parameters, float[] lora, str recipe, Tensor?[] fp8_copies, Tensor(a!)[] sinks, "
      "int[] modes, bool defers_wgrad) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  define<experts_wgrad>(
      library, "experts_wgrad(Tensor?[] terms, Tensor by_size, Tensor(a!) sink, bool accumulate) -> ()");
  define<experts_step>(
      library,
      "experts_step(Tensor x, Tensor? residual, Tensor chosen, Tensor weights, int first_expert, "
      "int all_experts, Tensor?[] parameters, float[] lora) -> Tensor");
}

}  // namespace tigon
