#include "layers/layer.h"

#include <utility>

#include "layers/dense.h"
#include "layers/mixers.h"
#include "layers/moe/moe.h"
#include "layers/rows.h"

namespace tigon {
namespace {

// At these levels the blocks save nothing, and the backward pass begins by running them again.
bool recomputes_blocks(const LayerCall& layer) { return layer.options.recompute >= Recompute::products; }

}  // namespace

Layer::Layer(const LayerCall& layer, const LayerSpec& spec, Parameters parameters, bool needs_grad_x) {
  size_t first = 0;
  const auto append = [&](const char* name, std::unique_ptr<Block> block) {
    const bool has_backward = needs_grad_x || parameters.trains_since(first);
    stages_.push_back({name, std::move(block), first, needs_grad_x, has_backward});
    needs_grad_x = has_backward;
    first = parameters.position();
  };
  if (spec.norm_linear) append("norm_linear", make_norm_linear(*spec.norm_linear, parameters));
  if (spec.attention) append("attention", make_attention(*spec.attention, parameters));
  if (spec.gated_attention)
    append("gated_attention", make_gated_attention(*spec.gated_attention, parameters));
  const bool expands_rows = spec.delta_rule && layer.batch.forest;
  if (expands_rows) append("expand_rows", make_expand_rows());
  if (spec.delta_rule) append("delta_rule", make_delta_rule(*spec.delta_rule, parameters));
  if (expands_rows) append("own_tokens", make_own_tokens());
  if (layer.batch.rows) append("select_rows", make_select_rows());
  if (spec.linear) append("linear", make_linear(*spec.linear, parameters));
  if (spec.mlp) append("mlp", make_mlp(*spec.mlp, parameters));
  if (spec.moe) append("moe", make_moe(*spec.moe, parameters));
  layer.call.require(!stages_.empty(), "a layer needs a block");
  parameters.require_all_taken();
}

Array Layer::forward(LayerCall& layer, Activations in, Saved& saved) const {
  if (!recomputes_blocks(layer)) return run_blocks(layer, std::move(in), saved).x;
  layer.options.keeps_attention = layer.options.recompute == Recompute::products;
  Saved dropped(false);
  Array y = run_blocks(layer, in, dropped).x;
  saved.push({in.x.owner, in.residual.owner, layer.results.attention, layer.results.lse});
  return y;
}

Array Layer::backward(LayerCall& layer, Activations grad, Saved& saved, const Sinks& sinks) const {
  if (recomputes_blocks(layer)) {
    const TraceRange range(kRecomputeRange);
    const auto [x, residual, attention, lse] = saved.pop<4>();
    layer.results = {attention, lse};
    layer.options.needs_output = false;
    run_blocks(layer, {layer.call.input(x.value(), "x"), layer.call.input(residual, "residual")}, saved);
    layer.results = {};
  }
  for (auto stage = stages_.rbegin(); stage != stages_.rend() && stage->has_backward; ++stage) {
    const TraceRange range(stage->name);
    layer.needs_grad_x = stage->needs_grad_x;
    const auto next = std::next(stage);
    layer.next = next != stages_.rend() && next->has_backward ? next->block.get() : nullptr;
    Sinks own = sinks.after(stage->first_parameter);
    grad = stage->block->backward(layer, std::move(grad), saved, own);
  }
  layer.lora_wgrads.flush();
  return stages_.front().needs_grad_x ? grad.x : Array{};
}

Activations Layer::run_blocks(LayerCall& layer, Activations in, Saved& saved) const {
  Saved dropped(false);
  layer.owns_x = false;
  for (const Stage& stage : stages_) {
    const TraceRange range(stage.name);
    layer.next = &stage != &stages_.back() ? std::next(&stage)->block.get() : nullptr;
    in = stage.block->forward(layer, std::move(in), stage.has_backward ? saved : dropped);
    layer.owns_x = true;
  }
  return in;
}

}  // namespace tigon
