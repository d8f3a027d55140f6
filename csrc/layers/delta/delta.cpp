// The delta rule block: everything that a Gated DeltaNet layer does between its projections, on [q | k | v
// | z | b | a]. It saves its input and the recurrence's output. The backward pass recomputes the convolution
// and the states, unless `save_states` makes the tensor-core kernels save those too.
#include <climits>

#include "layers/attention/kernels.h"
#include "layers/delta/kernels.h"
#include "layers/mixers.h"

namespace tigon {
namespace {

constexpr size_t kStateTensors = 5;  // what `save_states` adds

using ForwardResults = std::tuple<Tensor, Tensor, Tensor, std::vector<Tensor>>;

class DeltaLayer {
 public:
  DeltaLayer(const Call& call, const Tensor& projected, const std::vector<Tensor>& weights, int64_t key_heads,
             int64_t head_k_dim, double eps)
      : call_(call), projected_(call.input(projected, "projected")), eps_(static_cast<float>(eps)) {
    call.require(weights.size() == 4, "weights has ", weights.size(),
                 " tensors, but must be conv, a_log, dt_bias and norm");
    a_log_ = call.input(weights[1], "a_log", 1);
    dt_bias_ = call.input(weights[2], "dt_bias", 1, a_log_.cols);
    norm_ = call.input(weights[3], "norm", 1);
    const int64_t value_heads = a_log_.cols;
    call.require(key_heads > 0 && value_heads % key_heads == 0, value_heads, " value heads cannot share ",
                 key_heads, " key heads evenly");
    call.require(head_k_dim > 0 && larger(head_k_dim, norm_.cols) <= kMaxDeltaHeadDim,
                 "key heads have dimension ", head_k_dim, " and value heads ", norm_.cols,
                 ", but both must be from 1 to ", kMaxDeltaHeadDim);
    const int64_t width = 2 * (key_heads * head_k_dim + value_heads * norm_.cols + value_heads);
    call.require(projected_.cols == width, "projected is ", projected_.cols,
                 " wide, but q, k, v, z, b and a for ", key_heads, " key heads of ", head_k_dim, " and ",
                 value_heads, " value heads of ", norm_.cols, " need ", width);
    call.require(tokens() < INT_MAX / 2, tokens(), " tokens are too many; split the batch");
    shape_ = {static_cast<int>(key_heads), static_cast<int>(head_k_dim), static_cast<int>(value_heads),
              static_cast<int>(norm_.cols)};
    taps_ = call.input(weights[0], "conv", shape_.channels());
    call.require(taps_.cols <= kMaxConvTaps, "conv has ", taps_.cols, " taps, but at most ", kMaxConvTaps,
                 " are supported");
  }

  // Returns the layer's output, the recurrence's output, the sequences' final states, and any other saved
  // tensors.
  ForwardResults forward(const LayerBatch& batch, bool output_final_state, bool save_states) {
    call_.require(!output_final_state || !batch.forest, "samples that share rows cannot fill a cache");
    split_into_chunks(batch);
    const auto states = output_final_state ? call_.empty<float>(states_shape()) : Values<float>{};
    const Array o = empty_values(projected_.dtype);
    const Prepared prepared = prepare(recurrence_dtype(call_, shape_, projected_.dtype));
    std::vector<Tensor> saved = run_recurrence(call_, prepared.inputs, o, states, save_states);
    if (!saved.empty())
      saved.insert(saved.begin(), {call_.result(prepared.qkv), call_.result(prepared.gates)});
    return {normalized(o), call_.result(o), output_final_state ? states.tensor() : call_.nothing(), saved};
  }

  Tensor backward(const LayerBatch& batch, const Tensor& o_in, const std::vector<Tensor>& saved,
                  const Tensor& grad_y_in, Sinks& sinks) {
    const Array o = call_.input(o_in, "o", tokens(), shape_.value_width());
    const Array grad_y = call_.input(grad_y_in, "grad_y", tokens(), shape_.value_width());
    const Sink taps_sink = as_one_row(sinks.take(taps_));
    const Sink a_log_sink = sinks.take(a_log_);
    const Sink dt_bias_sink = sinks.take(dt_bias_);
    const Sink norm_sink = sinks.take(norm_);
    split_into_chunks(batch);
    const Array grad = call_.empty(tokens(), projected_.cols, projected_.dtype);
    const RecurrenceGradients recurrence_grads =
        norm_and_recurrence_backward(o, saved, grad_y, z(grad), norm_sink);

    const Array gate_partials = call_.empty(chunks_.capacity, recurrence_grads.gates.cols, DType::f32);
    call_.launch(DeltaGatesBackward{chunks_, logits(projected_), a_log_, dt_bias_, recurrence_grads.gates,
                                    logits(grad), gate_partials});
    sum_rows(call_, gate_partials, a_log_sink, dt_bias_sink);
    const Array tap_partials =
        taps_sink.wanted() ? call_.empty(chunks_.capacity, taps_sink.gradient.cols, DType::f32) : Array{};
    call_.launch(DeltaConvBackward{shape_, chunks_, conv_input(projected_), taps_, recurrence_grads.qkv,
                                   conv_input(grad), tap_partials});
    sum_rows(call_, tap_partials, taps_sink);
    return call_.result(grad);
  }

  Tensor step(const Tensor& conv_state, const Tensor& state) {
    const Array conv_inputs =
        call_.output(conv_state, "conv_state", tokens() * shape_.channels(), taps_.cols);
    const Array states =
        call_.output(state, "state", tokens() * shape_.value_heads * shape_.head_k_dim, shape_.head_v_dim);
    call_.require(states.dtype == DType::f32, "state is ", name_of(states.dtype), ", but must be float32");
    call_.require(state.is_contiguous(), "state is written in place, so it must be contiguous");
    build_chunk_table(tokens());
    const Array o = empty_values(projected_.dtype);
    call_.launch(DeltaStep{prepare(DType::f32, conv_inputs).inputs, o, static_cast<float*>(states.data)});
    return normalized(o);
  }

 private:
  struct Prepared {
    Array qkv;
    Array gates;
    DeltaInputs inputs;
  };

  int64_t tokens() const { return projected_.rows; }
  Shape states_shape() const {
    return {chunks_.num_seqs, shape_.value_heads, shape_.head_k_dim, shape_.head_v_dim};
  }
  Array empty_values(DType dtype) const { return call_.empty(tokens(), shape_.value_width(), dtype); }
  Array conv_input(const Array& all) const { return all.columns(0, shape_.channels()); }
  Array z(const Array& all) const { return all.columns(shape_.channels(), shape_.value_width()); }
  Array logits(const Array& all) const { return all.columns(all.cols - 2 * a_log_.cols, 2 * a_log_.cols); }

  void split_into_chunks(const LayerBatch& batch) {
    cu_seqlens_ = checked_cu_seqlens(
        call_, batch.forest ? batch.forest->forked_cu_seqlens : batch.cu_seqlens.value(), tokens());
    build_chunk_table(cu_seqlens_.size - 1);
    if (batch.forest) read_forks(*batch.forest);
  }

  void read_forks(const ForestIndices& forest) {
    level_ends_ = Call("delta_rule", forest.level_ends).values<int32_t>(forest.level_ends, "level_ends");
    if (level_ends_.size < 2) return;
    const std::span<const int32_t> ends(level_ends_.data, level_ends_.size);
    call_.require(ends.back() == chunks_.num_seqs, "the last level must end with the last sequence");
    children_ = call_.values<int32_t>(forest.children, "children", tokens() / kChunkRows * 2);
    fork_states_ = call_.empty<float>({ends.back() - ends.front(), shape_.value_width(), shape_.head_k_dim});
    forks_ = {reinterpret_cast<const Forks::Range*>(children_.data), ends, ends.front(), fork_states_.data};
  }

  void build_chunk_table(int64_t num_seqs) {
    constexpr int64_t kWords = sizeof(Chunk) / sizeof(int32_t);
    const int64_t capacity = Chunks::capacity_for(tokens(), num_seqs);
    table_ = call_.empty<int32_t>({capacity * kWords + 1});
    chunks_ = {cu_seqlens_.data, reinterpret_cast<Chunk*>(table_.data), table_.data + capacity * kWords,
               capacity, num_seqs};
    call_.launch(BuildChunkTable{chunks_});
  }

  Prepared prepare(DType dtype, const Array& conv_inputs = {}) const {
    const Array qkv = call_.empty(tokens(), shape_.channels(), dtype);
    const Array gates = call_.empty(tokens(), 2 * a_log_.cols, DType::f32);
    call_.launch(DeltaGates{logits(projected_), a_log_, dt_bias_, gates});
    call_.launch(DeltaConv{shape_, chunks_, conv_input(projected_), taps_, qkv, conv_inputs});
    return {qkv, gates, {shape_, chunks_, qkv, gates, forks_}};
  }

  GatedNorm norm(const Array& o, const Array& y) const {
    return {shape_, chunks_, o, z(projected_), norm_, eps_, y};
  }

  Tensor normalized(const Array& o) const {
    const Array y = empty_values(projected_.dtype);
    call_.launch(norm(o, y));
    return call_.result(y);
  }

  RecurrenceGradients norm_and_recurrence_backward(const Array& o, const std::vector<Tensor>& saved,
                                                   const Array& grad_y, const Array& grad_z,
                                                   const Sink& norm_sink) const {
    const DType dtype = recurrence_dtype(call_, shape_, projected_.dtype);
    const Array grad_o = empty_values(dtype);
    const Array partials = call_.empty(chunks_.capacity * shape_.value_heads, shape_.head_v_dim, DType::f32);
    call_.launch(GatedNormBackward{norm(o, {}), grad_y, grad_o, grad_z, partials});
    sum_rows(call_, partials, norm_sink);
    if (saved.empty()) return run_recurrence_backward(call_, prepare(dtype).inputs, {}, grad_o);
    call_.require(saved.size() == kStateTensors && dtype == DType::bf16,
                  "saved must be what the forward pass returned");
    const Array qkv = call_.input(saved[0], "the saved convolution", tokens(), shape_.channels());
    const Array gates = call_.input(saved[1], "the saved gates", tokens(), 2 * a_log_.cols);
    return run_recurrence_backward(call_, {shape_, chunks_, qkv, gates, forks_},
                                   {saved.begin() + 2, saved.end()}, grad_o);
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
  Array a_log_;
  Array dt_bias_;
  Array norm_;
  float eps_;
  DeltaShape shape_{};
  Values<int32_t> cu_seqlens_;
  Values<int32_t> table_;
  Chunks chunks_{};
  Values<int32_t> level_ends_;
  Values<int32_t> children_;
  Values<float> fork_states_;
  Forks forks_;
};

class DeltaRuleBlock : public Block {
 public:
  DeltaRuleBlock(const DeltaRuleSpec& spec, Parameters& parameters)
      : spec_(spec), weights_(all_present(parameters.take(4))) {}

  Activations forward(LayerCall& layer, Activations in, Saved& saved) const override {
    const LayerOptions& options = layer.options;
    const auto [y, o, final_states, states] =
        read(layer, in.x.owner.value())
            .forward(layer.batch, options.fills_cache, options.saves_states && saved.is_wanted());
    if (options.fills_cache) layer.results.cached = final_states;
    for (size_t i = 0; i < kStateTensors; ++i) saved.push({states.empty() ? OptionalTensor{} : states.at(i)});
    saved.push({in.x.owner, o});
    return {layer.call.input(y, "y"), in.residual};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& saved, Sinks& sinks) const override {
    const auto [projected, o] = saved.pop<2>();
    std::vector<Tensor> states;
    for (const OptionalTensor& state : saved.pop<kStateTensors>()) {
      if (state) states.push_back(*state);
    }
    const Tensor grad_x =
        read(layer, projected.value()).backward(layer.batch, o.value(), states, grad.x.owner.value(), sinks);
    return {layer.call.input(grad_x, "grad_x"), grad.residual};
  }

 private:
  DeltaLayer read(const LayerCall& layer, const Tensor& projected) const {
    return {layer.call, projected, weights_, spec_.key_heads, spec_.head_k_dim, spec_.eps};
  }

  DeltaRuleSpec spec_;
  std::vector<Tensor> weights_;
};

}  // namespace

std::unique_ptr<Block> make_delta_rule(const DeltaRuleSpec& spec, Parameters& parameters) {
  return std::make_unique<DeltaRuleBlock>(spec, parameters);
}

Tensor delta_step(const Call& call, const DeltaRuleSpec& spec, const Tensor& projected,
                  const std::vector<Tensor>& weights, const Tensor& conv_state, const Tensor& state) {
  return DeltaLayer(call, projected, weights, spec.key_heads, spec.head_k_dim, spec.eps)
      .step(conv_state, state);
}

}  // namespace tigon
