// The operators around the mixers that have no gradient: RoPE's table, and what a KV cache needs.
#include "layers/mixers.h"

#include "kernels/rotary/rotary.h"

namespace tigon {
namespace {

Tensor rotary_table(const Tensor& positions_in, const Tensor& frequencies_in, const Tensor& axis_in,
                    double scale) {
  const Call call("rotary_table", positions_in);
  call.require(positions_in.dim() == 2, "positions has ", positions_in.dim(),
               " dimensions, but must be [axes, tokens]");
  const auto positions = call.values<int32_t>(positions_in, "positions");
  const auto frequencies = call.values<float>(frequencies_in, "frequencies");
  const auto axis = call.values<int32_t>(axis_in, "axis", frequencies.size);
  const Array table = call.empty(positions_in.size(1), 2 * frequencies.size, DType::f32);
  call.launch(RotaryTable{positions.data, positions_in.size(0), frequencies.data, axis.data,
                          static_cast<float>(scale), table});
  return call.result(table);
}

Tensor rotate(const Tensor& qkv, const Tensor& table, const std::vector<OptionalTensor>& norms, int64_t heads,
              int64_t kv_heads, double eps) {
  const Call call("rotate", qkv);
  return call.result(rotated_qk(call, {heads, kv_heads, eps}, qkv, table, norms));
}

Tensor step_attention(const Tensor& qkv, const Tensor& table, const std::vector<OptionalTensor>& norms,
                      const Tensor& state, const Tensor& cache, int64_t max_seqlen, int64_t max_prompt_length,
                      int64_t group_size, int64_t heads, int64_t kv_heads, double eps, double scale) {
  const Call call("attention_step", qkv);
  return call.result(attention_step(call, {heads, kv_heads, eps, scale}, qkv, table, norms,
                                    {state, cache, max_seqlen, max_prompt_length, group_size}));
}

Tensor step_gated_attention(const Tensor& qkv, const Tensor& table, const std::vector<Tensor>& norms,
                            const Tensor& state, const Tensor& cache, int64_t max_seqlen,
                            int64_t max_prompt_length, int64_t group_size, int64_t heads, int64_t kv_heads,
                            double eps, double scale) {
  const Call call("gated_attention_step", qkv);
  return call.result(gated_attention_step(call, {heads, kv_heads, eps, scale}, qkv, table, norms,
                                          {state, cache, max_seqlen, max_prompt_length, group_size}));
}

Tensor step_delta(const Tensor& projected, const std::vector<Tensor>& weights, const Tensor& conv_state,
                  const Tensor& state, int64_t key_heads, int64_t head_k_dim, double eps) {
  return delta_step(Call("delta_step", projected), {key_heads, head_k_dim, eps}, projected, weights,
                    conv_state, state);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<rotary_table>(
      library, "rotary_table(Tensor positions, Tensor frequencies, Tensor axis, float scale) -> Tensor");
  define<rotate>(
      library,
      "rotate(Tensor qkv, Tensor table, Tensor?[] norms, int heads, int kv_heads, float eps) -> Tensor");
  define<step_attention>(
      library,
      "attention_step(Tensor qkv, Tensor table, Tensor?[] norms, Tensor state, Tensor(a!) cache, "
      "int max_seqlen, int max_prompt_length, int group_size, int heads, int kv_heads, float eps, "
      "float scale) -> Tensor");
  define<step_gated_attention>(library,
                               "gated_attention_step(Tensor qkv, Tensor table, Tensor[] norms, Tensor state, "
                               "Tensor(a!) cache, int max_seqlen, int max_prompt_length, int group_size, "
                               "int heads, int kv_heads, float eps, float scale) -> Tensor");
  define<step_delta>(
      library,
      "delta_step(Tensor projected, Tensor[] weights, Tensor(a!) conv_state, Tensor(b!) state, "
      "int key_heads, int head_k_dim, float eps) -> Tensor");
}

}  // namespace tigon
