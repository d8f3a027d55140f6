// What a layer is made of, and how one call runs it. src/tigon/ops/layer.py writes both as JSON.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/fields.h"

namespace tigon {

// What a layer recomputes in the backward pass. Norms and activation functions are recomputed at every level.
enum class Recompute : int32_t {
  none,
  mlp,       // the first GEMM of the MLP or the experts
  products,  // all but attention itself
  layer,
};
constexpr int kRecomputeLevels = 4;
constexpr Names<kRecomputeLevels> names_of(Recompute) { return {"none", "mlp", "products", "layer"}; }

// How a layer's kernels reach the GPU. src/tigon/ops/execution.py describes the modes.
enum class ExecutionMode : int32_t { eager, replayed, decoding };
constexpr Names<3> names_of(ExecutionMode) { return {"eager", "replayed", "decoding"}; }

// Weights whose outputs one GEMM writes side by side, such as q, k and v.
struct LinearSpec {
  int64_t segments = 0;
  std::string recipe;  // the FP8 recipe; empty for the layer's own dtype

  TIGON_FIELDS(segments, recipe)
};

// A norm, and the projections that read it. Their outputs are concatenated, and only a change of precision
// starts a new one.
struct NormLinearSpec {
  std::string norm;
  double eps = 0;
  std::vector<LinearSpec> projections;

  TIGON_FIELDS(norm, eps, projections)
};

struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  double eps = 0;  // of the QK-norm
  double scale = 0;
  bool causal = true;

  TIGON_FIELDS(heads, kv_heads, eps, scale, causal)
};

struct DeltaRuleSpec {
  int64_t key_heads = 0;
  int64_t head_k_dim = 0;
  double eps = 0;

  TIGON_FIELDS(key_heads, head_k_dim, eps)
};

// A projection with the activation before it.
struct ActivationLinearSpec {
  std::string activation;
  LinearSpec projection;

  TIGON_FIELDS(activation, projection)
};

struct MlpSpec {
  NormLinearSpec up;
  ActivationLinearSpec down;

  TIGON_FIELDS(up, down)
};

struct SharedExpertSpec {
  LinearSpec gate;
  LinearSpec up;
  ActivationLinearSpec down;

  TIGON_FIELDS(gate, up, down)
};

struct MoeSpec {
  std::string norm;
  double eps = 0;
  int64_t top_k = 0;
  bool normalize = true;  // The chosen experts' weights are scaled to sum to 1.
  std::optional<SharedExpertSpec> shared;
  LinearSpec experts;  // of gate_up, and equally of down

  TIGON_FIELDS(norm, eps, top_k, normalize, shared, experts)
};

// The blocks run in this order, and take their parameters in it. A whole layer has a `norm_linear`, one
// mixer, a `linear` and a feed-forward block. A layer that is split, or has a wrapped module, runs as several
// parts.
struct LayerSpec {
  std::optional<NormLinearSpec> norm_linear;
  std::optional<AttentionSpec> attention;
  std::optional<AttentionSpec> gated_attention;
  std::optional<DeltaRuleSpec> delta_rule;
  std::optional<ActivationLinearSpec> linear;
  std::optional<MlpSpec> mlp;
  std::optional<MoeSpec> moe;

  TIGON_FIELDS(norm_linear, attention, gated_attention, delta_rule, linear, mlp, moe)
};

struct LayerOptions {
  Recompute recompute = Recompute::none;
  bool saves_states = false;  // the delta rule's convolution and states, or q and k after a QK-norm
  bool saves_inputs = false;  // those that a norm or an MLP's activation gives to a dense projection
  // A forward pass that is repeated only for what it saves has no need of the feed-forward block's output.
  bool needs_output = true;
  bool keeps_attention = false;  // for such a repetition, which then skips attention itself
  bool fills_cache = false;
  bool returns_router_load = false;
  ExecutionMode mode = ExecutionMode::replayed;

  TIGON_FIELDS(recompute, saves_states, saves_inputs, needs_output, keeps_attention, fills_cache,
               returns_router_load, mode)
};

}  // namespace tigon
