// The delta stage: all that a gated delta layer does between its projections, on [q | k | v | z | b | a].
// It keeps its input and the recurrence's output. The backward pass repeats the convolution and the states,
// unless the tensor-core kernels were asked to keep those too.
#include <climits>

#include "ops/attention/kernels.h"
#include "ops/delta/kernels.h"
#include "ops/sinks.h"

namespace tigon {
namespace {

using ForwardResults = std::tuple<Tensor, Tensor, Tensor, std::vector<Tensor>>;

class DeltaLayer {
 public:
  DeltaLayer(const Call& call, const Tensor& projected, const std::vector<Tensor>& weights, int64_t key_heads,
             int64_t key_size, double eps)
      : call_(call), projected_(call.input(projected, "projected")), eps_(static_cast<float>(eps)) {
    call.require(weights.size() == 4, "weights has ", weights.size(),
                 " tensors, but must be conv, log_rate, step_bias and norm");
    log_rate_ = call.input(weights[1], "log_rate", 1);
    step_bias_ = call.input(weights[2], "step_bias", 1, log_rate_.cols);
    norm_ = call.input(weights[3], "norm", 1);
    const int64_t heads = log_rate_.cols;
    call.require(key_heads > 0 && heads % key_heads == 0, heads, " value heads cannot share ", key_heads,
                 " key heads evenly");
    call.require(key_size > 0 && larger(key_size, norm_.cols) <= kMaxDeltaHeadSize, "keys have size ",
                 key_size, " and values ", norm_.cols, ", but both must be from 1 to ", kMaxDeltaHeadSize);
    const int64_t width = 2 * (key_heads * key_size + heads * norm_.cols + heads);
    call.require(projected_.cols == width, "projected is ", projected_.cols,
                 " wide, but q, k, v, z, b and a for ", key_heads, " key heads of ", key_size, " and ", heads,
                 " value heads of ", norm_.cols, " need ", width);
    call.require(tokens() < INT_MAX / 2, tokens(), " tokens are too many; split the batch");
    shape_ = {static_cast<int>(key_heads), static_cast<int>(key_size), static_cast<int>(heads),
              static_cast<int>(norm_.cols)};
    taps_ = call.input(weights[0], "conv", shape_.channels());
    call.require(taps_.cols <= kMaxDeltaTaps, "conv has ", taps_.cols, " taps, but at most ", kMaxDeltaTaps,
                 " are supported");
  }

  // Returns the output, the recurrence's, the samples' last states, and whatever else is kept.
  ForwardResults forward(const Tensor& cu_seqlens, bool gives_states, bool keeps) {
    cut_samples(cu_seqlens);
    const auto states = gives_states ? call_.empty<float>(states_shape()) : Values<float>{};
    const Array o = like_values(projected_.dtype);
    const Prepared prepared = prepare(recurrence_dtype(call_, shape_, projected_.dtype));
    std::vector<Tensor> kept = run_recurrence(call_, prepared.inputs, o, states, keeps);
    if (!kept.empty())
      kept.insert(kept.begin(), {call_.result(prepared.mixed), call_.result(prepared.gates)});
    return {normalized(o), call_.result(o), gives_states ? states.tensor() : call_.nothing(), kept};
  }

  Tensor backward(const Tensor& cu_seqlens, const Tensor& o_in, const std::vector<Tensor>& kept,
                  const Tensor& grad_y_in, Sinks& sinks) {
    const Array o = call_.input(o_in, "o", tokens(), shape_.value_width());
    const Array grad_y = call_.input(grad_y_in, "grad_y", tokens(), shape_.value_width());
    const Sink taps_sink = as_one_row(sinks.take(taps_));
    const Sink rate_sink = sinks.take(log_rate_);
    const Sink bias_sink = sinks.take(step_bias_);
    const Sink norm_sink = sinks.take(norm_);
    cut_samples(cu_seqlens);
    const Array grad = call_.empty(tokens(), projected_.cols, projected_.dtype);
    const RecurrenceGradients inner = through_recurrence(o, kept, grad_y, z(grad), norm_sink);

    const Array gate_sums = call_.empty(chunks_.slots, inner.gates.cols, DType::f32);
    call_.launch(DeltaGatesBackward{chunks_, logits(projected_), log_rate_, step_bias_, inner.gates,
                                    logits(grad), gate_sums});
    sum_rows(call_, gate_sums, rate_sink, bias_sink);
    const Array tap_sums =
        taps_sink.wanted() ? call_.empty(chunks_.slots, taps_sink.gradient.cols, DType::f32) : Array{};
    call_.launch(DeltaMixBackward{shape_, chunks_, qkv(projected_), taps_, inner.mixed, qkv(grad), tap_sums});
    sum_rows(call_, tap_sums, taps_sink);
    return call_.result(grad);
  }

  Tensor step(const Tensor& conv_state, const Tensor& state) {
    const Array recent = call_.output(conv_state, "conv_state", tokens() * shape_.channels(), taps_.cols);
    const Array states =
        call_.output(state, "state", tokens() * shape_.heads * shape_.key_size, shape_.value_size);
    call_.require(states.dtype == DType::f32, "state is ", name_of(states.dtype), ", but must be float32");
    call_.require(state.is_contiguous(), "state is written in place, so it must be contiguous");
    cut(tokens());
    const Array o = like_values(projected_.dtype);
    call_.launch(DeltaStep{prepare(DType::f32, recent).inputs, o, static_cast<float*>(states.data)});
    return normalized(o);
  }

 private:
  struct Prepared {
    Array mixed;
    Array gates;
    DeltaInputs inputs;
  };

  int64_t tokens() const { return projected_.rows; }
  Shape states_shape() const { return {chunks_.samples, shape_.heads, shape_.key_size, shape_.value_size}; }
  Array like_values(DType dtype) const { return call_.empty(tokens(), shape_.value_width(), dtype); }
  Array qkv(const Array& all) const { return all.columns(0, shape_.channels()); }
  Array z(const Array& all) const { return all.columns(shape_.channels(), shape_.value_width()); }
  Array logits(const Array& all) const {
    return all.columns(all.cols - 2 * log_rate_.cols, 2 * log_rate_.cols);
  }

  void cut_samples(const Tensor& cu_seqlens) {
    starts_ = checked_cu_seqlens(call_, cu_seqlens, tokens());
    cut(starts_.size - 1);
  }

  void cut(int64_t samples) {
    constexpr int64_t kWords = sizeof(Chunk) / sizeof(int32_t);
    const int64_t slots = Chunks::slots_for(tokens(), samples);
    table_ = call_.empty<int32_t>({slots * kWords + 1});
    chunks_ = {starts_.data, reinterpret_cast<Chunk*>(table_.data), table_.data + slots * kWords, slots,
               samples};
    call_.launch(CutChunks{chunks_});
  }

  Prepared prepare(DType dtype, const Array& recent = {}) const {
    const Array mixed = call_.empty(tokens(), shape_.channels(), dtype);
    const Array gates = call_.empty(tokens(), 2 * log_rate_.cols, DType::f32);
    call_.launch(DeltaGates{logits(projected_), log_rate_, step_bias_, gates});
    call_.launch(DeltaMix{shape_, chunks_, qkv(projected_), taps_, mixed, recent});
    return {mixed, gates, {shape_, chunks_, mixed, gates}};
  }

  GatedNorm norm(const Array& o, const Array& y) const {
    return {shape_, chunks_, o, z(projected_), norm_, eps_, y};
  }

  Tensor normalized(const Array& o) const {
    const Array y = like_values(projected_.dtype);
    call_.launch(norm(o, y));
    return call_.result(y);
  }

  RecurrenceGradients through_recurrence(const Array& o, const std::vector<Tensor>& kept, const Array& grad_y,
                                         const Array& grad_z, const Sink& norm_sink) const {
    const DType dtype = recurrence_dtype(call_, shape_, projected_.dtype);
    const Array grad_o = like_values(dtype);
    const Array sums = call_.empty(chunks_.slots * shape_.heads, shape_.value_size, DType::f32);
    call_.launch(GatedNormBackward{norm(o, {}), grad_y, grad_o, grad_z, sums});
    sum_rows(call_, sums, norm_sink);
    if (kept.empty()) return run_recurrence_backward(call_, prepare(dtype).inputs, {}, grad_o);
    call_.require(kept.size() == 5 && dtype == DType::bf16, "kept must be what the forward pass returned");
    const Array mixed = call_.input(kept[0], "the kept convolution", tokens(), shape_.channels());
    const Array gates = call_.input(kept[1], "the kept gates", tokens(), 2 * log_rate_.cols);
    return run_recurrence_backward(call_, {shape_, chunks_, mixed, gates}, {kept.begin() + 2, kept.end()},
                                   grad_o);
  }

  Sink as_one_row(Sink sink) const {
    Matrix& gradient = sink.gradient;
    call_.require(gradient.stride == gradient.cols, "conv's sink must be contiguous");
    const int64_t size = gradient.rows * gradient.cols;
    gradient = {gradient.data, gradient.dtype, 1, size, size};
    return sink;
  }

  const Call& call_;
  Array projected_;
  Array taps_;
  Array log_rate_;
  Array step_bias_;
  Array norm_;
  float eps_;
  DeltaShape shape_{};
  Values<int32_t> starts_;
  Values<int32_t> table_;
  Chunks chunks_{};
};

ForwardResults delta_forward(const Tensor& projected, const std::vector<Tensor>& weights,
                             const Tensor& cu_seqlens, int64_t key_heads, int64_t key_size, double eps,
                             bool gives_states, bool keeps) {
  const Call call("delta_rule", projected);
  return DeltaLayer(call, projected, weights, key_heads, key_size, eps)
      .forward(cu_seqlens, gives_states, keeps);
}

Tensor delta_backward(const Tensor& grad_y, const Tensor& o, const std::vector<Tensor>& kept,
                      const Tensor& projected, const std::vector<Tensor>& weights, const Tensor& cu_seqlens,
                      int64_t key_heads, int64_t key_size, double eps, const std::vector<Tensor>& tensors,
                      const std::vector<int64_t>& modes) {
  const Call call("delta_rule_backward", grad_y);
  Sinks sinks(call, tensors, modes);
  return DeltaLayer(call, projected, weights, key_heads, key_size, eps)
      .backward(cu_seqlens, o, kept, grad_y, sinks);
}

Tensor delta_step(const Tensor& projected, const std::vector<Tensor>& weights, const Tensor& conv_state,
                  const Tensor& state, int64_t key_heads, int64_t key_size, double eps) {
  const Call call("delta_step", projected);
  return DeltaLayer(call, projected, weights, key_heads, key_size, eps).step(conv_state, state);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<delta_forward>(
      library,
      "delta_forward(Tensor projected, Tensor[] weights, Tensor cu_seqlens, int key_heads, "
      "int key_size, float eps, bool gives_states, bool keeps) -> (Tensor, Tensor, Tensor, Tensor[])");
  define<delta_backward>(
      library,
      "delta_backward(Tensor grad_y, Tensor o, Tensor[] kept, Tensor projected, Tensor[] weights, Tensor "
      "cu_seqlens, int key_heads, int key_size, float eps, Tensor(a!)[] sinks, int[] modes) -> Tensor");
  define<delta_step>(
      library,
      "delta_step(Tensor projected, Tensor[] weights, Tensor(a!) conv_state, Tensor(b!) state, "
      "int key_heads, int key_size, float eps) -> Tensor");
}

}  // namespace tigon
