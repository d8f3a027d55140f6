// The two operators that run a layer, or any part of one. src/tigon/ops/layer.py describes their arguments.
#include "layers/layer.h"

#include "core/json.h"

namespace tigon {
namespace {

using Tensors = std::vector<OptionalTensor>;

// The arguments that both operators take.
#define TIGON_LAYER_SCHEMA                                                                             \
  "str spec, str options, Tensor?[] parameters, float[] lora, Tensor?[] fp8_copies, Tensor?[] batch, " \
  "int max_seqlen, ScalarType dtype, int[] needs_grad"

// `batch` has LayerBatch's own tensors, and then any of its forest.
LayerCall read_call(const Call& call, const LayerOptions& options, const Tensors& batch, int64_t max_seqlen,
                    ScalarType dtype) {
  constexpr size_t kOwn = 7;
  constexpr size_t kOfForest = 12;
  call.require(batch.size() == kOwn || batch.size() == kOwn + kOfForest, "batch has ", batch.size(),
               " tensors, but must have LayerBatch's ", kOwn, ", and may have a forest's ", kOfForest);
  std::optional<ForestIndices> forest;
  if (batch.size() > kOwn) {
    auto next = [each = batch.begin() + kOwn]() mutable { return (each++)->value(); };
    forest = ForestIndices{
        next(), {next(), next(), next()}, {next(), next(), next()}, next(), next(), next(), next(), next()};
  }
  return {call,
          call.dtype(dtype, "dtype"),
          options,
          {batch[0], batch[1], batch[2], batch[3], batch[4], batch[5], batch[6], forest, max_seqlen}};
}

// `needs_grad` has a flag for x, and then one for each parameter.
Layer read_layer(const LayerCall& layer, const std::string& spec, const Tensors& parameters,
                 const std::vector<double>& lora, const Tensors& fp8_copies,
                 std::span<const int64_t> needs_grad) {
  layer.call.require(!needs_grad.empty(), "needs_grad is empty");
  return {layer,
          from_json<LayerSpec>(spec, "spec"),
          {layer.call, parameters, needs_grad.subspan(1), lora, fp8_copies},
          needs_grad[0] != 0};
}

// Returns y, the fields of LayerResults, and the saved tensors.
std::tuple<Tensor, Tensors, Tensors> layer_forward(const Tensor& x, const OptionalTensor& residual,
                                                   const OptionalTensor& attention, const OptionalTensor& lse,
                                                   const std::string& spec, const std::string& options,
                                                   const Tensors& parameters, const std::vector<double>& lora,
                                                   const Tensors& fp8_copies, const Tensors& batch,
                                                   int64_t max_seqlen, ScalarType dtype,
                                                   const std::vector<int64_t>& needs_grad) {
  const auto settings = from_json<LayerOptions>(options, "options");
  const Call call("layer", x, settings.mode);
  const Activations in{call.input(x, "x"), call.input(residual, "residual")};
  LayerCall layer = read_call(call, settings, batch, max_seqlen, dtype);
  layer.results = {attention, lse};
  Saved saved(true);
  const Array y = read_layer(layer, spec, parameters, lora, fp8_copies, needs_grad).forward(layer, in, saved);
  const auto& [kept_attention, kept_lse, cached, logits, load, chosen] = layer.results;
  return {call.result(y), {kept_attention, kept_lse, cached, logits, load, chosen}, saved.tensors()};
}

// Returns x's gradient if that needs one, and what the experts deferred.
std::tuple<OptionalTensor, Tensors> layer_backward(
    const Tensor& grad_y, const OptionalTensor& grad_residual, const OptionalTensor& grad_logits,
    const OptionalTensor& grad_load, const Tensors& tensors, const std::string& spec,
    const std::string& options, const Tensors& parameters, const std::vector<double>& lora,
    const Tensors& fp8_copies, const Tensors& batch, int64_t max_seqlen, ScalarType dtype,
    const std::vector<int64_t>& needs_grad, bool deterministic, bool defers_wgrad,
    const std::vector<Tensor>& sinks, const std::vector<int64_t>& modes) {
  const auto settings = from_json<LayerOptions>(options, "options");
  const Call call("layer_backward", grad_y, settings.mode);
  const Activations grad{call.input(grad_y, "grad_y"), call.input(grad_residual, "grad_residual")};
  LayerCall layer = read_call(call, settings, batch, max_seqlen, dtype);
  layer.grad_logits = grad_logits;
  layer.grad_load = grad_load;
  layer.deterministic = deterministic;
  layer.defers_wgrad = defers_wgrad;
  Saved saved(tensors);
  const Array grad_x = read_layer(layer, spec, parameters, lora, fp8_copies, needs_grad)
                           .backward(layer, grad, saved, {call, sinks, modes});
  return {grad_x.owner, layer.deferred};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<layer_forward>(
      library, "layer_forward(Tensor x, Tensor? residual, Tensor? attention, Tensor? lse, " TIGON_LAYER_SCHEMA
               ") -> (Tensor, Tensor?[], Tensor?[])");
  define<layer_backward>(
      library,
      "layer_backward(Tensor grad_y, Tensor? grad_residual, Tensor? grad_logits, Tensor? grad_load, "
      "Tensor?[] saved, " TIGON_LAYER_SCHEMA
      ", bool deterministic, bool defers_wgrad, Tensor(a!)[] sinks, int[] modes) -> (Tensor?, Tensor?[])");
}

}  // namespace tigon
