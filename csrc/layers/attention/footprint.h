// The memory that the attention and gated attention blocks save and allocate.
#pragma once

#include "kernels/attention/cudnn/attention.h"
#include "layers/footprint.h"

namespace tigon {

// Returns the bytes of attention's output and lse, which `keeps_attention` keeps.
inline int64_t attention_result_bytes(const LayerShape& layer) {
  return layer.rows * (layer.bytes(layer.query_width) + layer.heads * kWordBytes);
}

// Returns the bytes of the buffers in which attention's backward pass accumulates its gradients.
inline int64_t attention_accumulator_bytes(const LayerShape& layer) {
  const int64_t queries = layer.query_width;
  if (layer.repeated_rows > 0) {
    // Each token has a copy of its k and v, and their gradients. torch's kernel writes those of k and v first
    // for every query head, and then returns sums of its own.
    const bool runs_on_torch = layer.gates_attention && layer.kernel_path != KernelPath::hopper;
    const int64_t of_token = 4 * layer.key_width + (runs_on_torch ? 2 * (queries + layer.key_width) : 0);
    const bool accumulates = runs_on_torch || !layer.gates_attention;
    return layer.bytes(layer.with_repeated_rows().rows * of_token) +
           (accumulates ? layer.rows * queries * kWordBytes : 0);
  }
  if (layer.kernel_path == KernelPath::library) {
    // cuDNN has one for q, with its stride, and one each for k and v with a copy for every query head. It
    // also needs dense copies of k and v, and writes gradients with its inputs' strides.
    const int64_t query_stride = layer.gates_attention ? queries + layer.key_width : layer.qkv_width();
    return cudnn_token_bucket(layer.rows) * (query_stride + 2 * queries) * kWordBytes +
           layer.bytes(layer.rows * (queries + 4 * layer.key_width));
  }
  if (!layer.gates_attention) return layer.rows * layer.qkv_width() * kWordBytes;
  if (layer.kernel_path == KernelPath::hopper) return layer.rows * 2 * layer.key_width * kWordBytes;
  // torch's kernel returns gradients of its own, with those of k and v first for every query head.
  return layer.rows * (layer.bytes(layer.qkv_width() + 2 * queries) + queries * kWordBytes);
}

// The backward pass rotates q and k again.
inline Footprint attention_footprint(const LayerShape& layer) {
  const int64_t queries = layer.query_width;
  const int64_t projected = layer.qkv_width() + (layer.gates_attention ? queries : 0);
  const int64_t working = layer.gates_attention ? layer.qkv_width() + 5 * queries + 2 * layer.key_width
                                                : 2 * layer.qkv_width() + queries;
  return {layer.bytes(layer.rows * projected) + attention_result_bytes(layer),
          layer.bytes(layer.rows * working) + attention_accumulator_bytes(layer)};
}

// Returns what `saves_states` adds: q and k after a QK-norm. Under FP8, spare memory gains more as copies of
// the weights.
inline int64_t attention_state_bytes(const LayerShape& layer) {
  if (!layer.has_qk_norm || layer.gates_attention || layer.is_fp8()) return 0;
  return layer.bytes(layer.rows * (layer.query_width + layer.key_width));
}

}  // namespace tigon
