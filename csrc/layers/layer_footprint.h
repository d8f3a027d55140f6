// The memory of a whole layer, from that of its blocks. It follows the recomputation in layer.cpp.
#pragma once

#include <algorithm>

#include "layers/attention/footprint.h"
#include "layers/delta/footprint.h"
#include "layers/moe/footprint.h"

namespace tigon {

struct LayerFootprint {
  int64_t saved = 0;
  int64_t resident = 0;       // the part of that which is never offloaded
  int64_t backward_peak = 0;  // with what the layer has saved
};

inline LayerFootprint layer_footprint(const LayerShape& layer, Recompute level) {
  const Footprint mixer =
      layer.is_recurrent ? delta_rule_footprint(layer.with_repeated_rows()) : attention_footprint(layer);
  const bool reads_saved_output = !layer.gates_attention && layer.gathered_rows == 0;
  const Footprint output = layer.is_recurrent
                               ? linear_footprint(layer, layer.recurrent_value_width, false)
                               : linear_footprint(layer, layer.query_width, reads_saved_output);
  const auto feed_forward = layer.experts > 0 ? moe_footprint : mlp_footprint;
  const Footprint full = feed_forward(layer, /*recomputes=*/false);
  const Footprint second_half = feed_forward(layer, level != Recompute::none);
  const int64_t low_rank_and_gathered =
      layer.bytes(layer.rows * layer.lora_ranks + layer.gathered_rows * layer.width);
  const int64_t first_half =
      norm_linear_footprint(layer).saved + mixer.saved + output.saved + low_rank_and_gathered;
  const int64_t residual = layer.bytes(layer.rows * layer.width);

  LayerFootprint result;
  // What the backward pass has freed when it reaches the mixer. A whole layer's caller holds the saved
  // tensors until the call returns, so only those that the call has recomputed can go.
  int64_t freed = full.saved + output.saved;
  if (level <= Recompute::mlp) {
    result = {first_half + second_half.saved, routing_bytes(layer)};
    if (!layer.is_split) freed = full.saved - second_half.saved;
  } else {
    const bool keeps_attention = level == Recompute::products && !layer.is_recurrent;
    const int64_t attention = keeps_attention ? attention_result_bytes(layer) : 0;
    // A split layer holds these outside autograd, and does not sort its tokens again.
    result.resident = layer.is_split ? attention + routing_bytes(layer) : 0;
    result.saved = residual + std::max(attention, result.resident);
  }
  // The caller holds the output's gradient too, beside the one that the feed-forward block returns.
  result.backward_peak =
      first_half + residual +
      std::max(second_half.saved + second_half.working, full.saved + residual + mixer.working - freed);
  return result;
}

}  // namespace tigon
