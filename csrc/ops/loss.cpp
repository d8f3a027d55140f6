// The LM head fused with its loss. It works on a chunk of rows at a time, so that only one chunk's logits
// ever exist.
//
// The weight's gradient accumulates in fp32 over all chunks but the last. The last chunk's wgrad GEMM waits
// until the gradient's scale and sink are known, and then finishes the sum in its epilogue. So the sum is
// rounded once, and a single chunk needs no fp32 copy of the head at all.
//
// With LoRA, the low-rank activations come as extra columns of the hidden states, and `lora_b` is their
// weight.
#include "kernels/add/add.h"
#include "kernels/softmax/softmax.h"
#include "layers/linear/gemm.h"

namespace tigon {
namespace {

class Head {
 public:
  Head(const Call& call, const Tensor& hidden, const Tensor& weight, const Tensor& targets,
       int64_t chunk_rows, const OptionalTensor& lora_b = {})
      : call_(call),
        hidden_(call.input(hidden, "hidden")),
        lora_b_(call.cast(call.input(lora_b, "lora_b"), hidden_.dtype)),
        weight_(call.cast(call.input(weight, "weight", lora_b ? lora_b_.rows : kAnySize,
                                     larger<int64_t>(0, hidden_.cols - lora_b_.cols)),
                          hidden_.dtype)),
        targets_(call.values<int32_t>(targets, "targets", hidden_.rows)),
        chunk_rows_(chunk_rows) {
    call.require(chunk_rows > 0, "chunk_rows is ", chunk_rows, ", but must be positive");
    buffer_ = call.empty(smaller(chunk_rows, hidden_.rows), round_up(weight_.rows, 8), hidden_.dtype);
  }

  const Array& hidden() const { return hidden_; }
  const Array& weight() const { return weight_; }
  const Array& buffer() const { return buffer_; }
  const Array& partial() const { return partial_; }
  const Array& lora_b_gradient() const { return grad_lora_b_; }

  void enable_lora_b_gradient() {
    grad_lora_b_ = call_.empty(lora_b_.rows, lora_b_.cols, DType::f32);
    fill_zero(grad_lora_b_.tensor());
  }

  // Calls body(first row, logits, targets). The first chunk is the short one, so the last fills the buffer.
  template <class Body>
  void for_each_chunk(const Body& body) const {
    int64_t rows = (hidden_.rows - 1) % chunk_rows_ + 1;
    for (int64_t first = 0; first < hidden_.rows; first += rows, rows = chunk_rows_) {
      const Array logits = buffer_.row_range(0, rows).columns(0, weight_.rows);
      const Array chunk = hidden_.row_range(first, rows);
      grouped_gemm(call_, {}, {base_columns(chunk)}, weight_, /*transposed=*/true,
                   lora_b_.owner ? LoraTerm{lora_columns(chunk), lora_b_} : LoraTerm{}, logits);
      body(first, logits, targets_.data + first);
    }
  }

  void backward_chunk(int64_t first, const Array& grad_logits, const Array& grad_hidden,
                      bool needs_grad_weight) {
    const int64_t rows = grad_logits.rows;
    const Array chunk = hidden_.row_range(first, rows);
    if (grad_hidden.owner) {
      const Array grad_chunk = grad_hidden.row_range(first, rows);
      gemm(call_, grad_logits, weight_, /*transposed=*/false, {}, base_columns(grad_chunk));
      if (lora_b_.owner)
        gemm(call_, grad_logits, lora_b_, /*transposed=*/false, {}, lora_columns(grad_chunk));
    }
    if (grad_lora_b_.owner)
      wgrad(call_, grad_logits, lora_columns(chunk), {grad_lora_b_, /*accumulate=*/true});
    if (!needs_grad_weight || first + rows == hidden_.rows) return;
    if (first == 0) partial_ = call_.empty(weight_.rows, weight_.cols, DType::f32);
    wgrad(call_, grad_logits, base_columns(chunk), {partial_, /*accumulate=*/first > 0});
  }

 private:
  Array base_columns(const Array& rows) const { return rows.columns(0, weight_.cols); }
  Array lora_columns(const Array& rows) const { return rows.columns(weight_.cols, lora_b_.cols); }

  const Call& call_;
  Array hidden_;
  Array lora_b_;
  Array weight_;
  Values<int32_t> targets_;
  int64_t chunk_rows_;
  Array buffer_;
  Array partial_;
  Array grad_lora_b_;
};

void finish_weight_gradient(const Call& call, const Array& last_chunk, const Array& hidden,
                            const Array& partial, const float* scale, const Sink& sink) {
  if (!sink.wanted()) return;
  wgrad(call, last_chunk.columns(0, sink.gradient.rows),
        hidden.row_range(hidden.rows - last_chunk.rows, last_chunk.rows).columns(0, sink.gradient.cols), sink,
        partial, scale);
}

// Returns each row's [loss, correct], and what the backward pass needs: the hidden states' gradient, the
// gradient of the last chunk's logits, the other chunks' part of the weight's gradient, and the gradient of
// `lora_b`.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> cross_entropy_forward(
    const Tensor& hidden, const Tensor& weight, const OptionalTensor& lora_b, const Tensor& targets,
    const OptionalTensor& token_weights, double smoothing, int64_t chunk_rows, bool needs_grad_hidden,
    bool needs_grad_weight, bool needs_grad_lora_b) {
  const Call call("linear_cross_entropy", hidden);
  call.require(smoothing >= 0 && smoothing <= 1, "label smoothing is ", smoothing,
               ", but must be from 0 to 1");
  call.require(lora_b || !needs_grad_lora_b, "there is no lora_b to take the gradient of");
  Head head(call, hidden, weight, targets, chunk_rows, lora_b);
  if (needs_grad_lora_b) head.enable_lora_b_gradient();
  const int64_t rows = head.hidden().rows;
  const auto weights = call.values<float>(token_weights, "token_weights", rows);
  const auto results = call.empty<float>({rows, 2});
  const Array grad_hidden =
      needs_grad_hidden ? call.empty(rows, head.hidden().cols, head.hidden().dtype) : Array{};
  head.for_each_chunk([&](int64_t first, const Array& logits, const int32_t* chunk_targets) {
    call.launch(CrossEntropy{.logits = logits,
                             .targets = chunk_targets,
                             .weights = token_weights ? weights.data + first : nullptr,
                             .smoothing = static_cast<float>(smoothing),
                             .differentiate = needs_grad_hidden || needs_grad_weight || needs_grad_lora_b,
                             .results = results.data + 2 * first});
    head.backward_chunk(first, logits, grad_hidden, needs_grad_weight);
  });
  return {results.tensor(), call.result(grad_hidden),
          call.result(needs_grad_weight ? head.buffer() : Array{}), call.result(head.partial()),
          call.result(head.lora_b_gradient())};
}

// Without a `last_chunk`, `partial` is the whole of the weight's gradient.
Tensor cross_entropy_backward(const Tensor& scale_in, const OptionalTensor& hidden_in,
                              const Tensor& grad_hidden, const OptionalTensor& last_chunk,
                              const Tensor& partial, int64_t vocabulary, int64_t hidden_size,
                              const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes) {
  const Call call("linear_cross_entropy_backward", scale_in);
  const auto scale = call.values<float>(scale_in, "scale", 1);
  const Sink sink = Sinks(call, tensors, modes).take({.rows = vocabulary, .cols = hidden_size});
  if (sink.wanted() && !last_chunk) {
    call.launch(Add{.a = call.input(partial, "partial", vocabulary, hidden_size),
                    .b = sink.accumulate ? sink.gradient : Array{},
                    .out = sink.gradient,
                    .scale = scale.data});
  } else if (sink.wanted()) {
    const Array hidden = call.input(hidden_in, "hidden");
    call.require(hidden_size <= hidden.cols, "the head takes ", hidden_size,
                 " features, but the hidden states are ", hidden.cols, " wide");
    const Array grad_logits = call.input(last_chunk, "last_chunk", kAnySize, round_up(vocabulary, 8));
    call.require(grad_logits.rows <= hidden.rows && grad_logits.dtype == hidden.dtype,
                 "last_chunk does not come from these hidden states");
    const Array addend = partial.numel() > 0
                             ? call.cast(call.input(partial, "partial", vocabulary, hidden_size), DType::f32)
                             : Array{};
    finish_weight_gradient(call, grad_logits, hidden, addend, scale.data, sink);
  }
  if (grad_hidden.dim() != 2) return call.nothing();
  const Array unscaled = call.input(grad_hidden, "grad_hidden");
  const Array scaled = call.empty(unscaled.rows, unscaled.cols, unscaled.dtype);
  call.launch(Add{.a = unscaled, .out = scaled, .scale = scale.data});
  return call.result(scaled);
}

SoftmaxShard shard_of(const Call& call, const Array& logits, const int32_t* targets, int64_t first_token,
                      double temperature) {
  call.require(temperature > 0, "temperature is ", temperature, ", but must be positive");
  return {logits, targets, first_token, static_cast<float>(temperature)};
}

Tensor softmax_stats_forward(const Tensor& hidden, const Tensor& weight, const Tensor& targets,
                             int64_t first_token, double temperature, int64_t chunk_rows) {
  const Call call("linear_log_probs", hidden);
  const Head head(call, hidden, weight, targets, chunk_rows);
  const auto stats = call.empty<float>({head.hidden().rows, 3});
  head.for_each_chunk([&](int64_t first, const Array& logits, const int32_t* chunk_targets) {
    call.launch(SoftmaxStatsForward{shard_of(call, logits, chunk_targets, first_token, temperature),
                                    reinterpret_cast<SoftmaxStats*>(stats.data) + first});
  });
  return stats.tensor();
}

Tensor softmax_stats_backward(const Tensor& grad_stats, const Tensor& stats_in, const Tensor& hidden,
                              const Tensor& weight, const Tensor& targets, int64_t first_token,
                              double temperature, int64_t chunk_rows, const std::vector<Tensor>& tensors,
                              const std::vector<int64_t>& modes) {
  const Call call("linear_log_probs_backward", grad_stats);
  Head head(call, hidden, weight, targets, chunk_rows);
  const int64_t rows = head.hidden().rows;
  const auto stats = call.values<float>(stats_in, "stats", 3 * rows);
  const auto grads = call.values<float>(grad_stats, "grad_stats", 3 * rows);
  const Sink sink = Sinks(call, tensors, modes).take(head.weight());
  const Array grad_hidden = call.empty(rows, head.hidden().cols, head.hidden().dtype);
  head.for_each_chunk([&](int64_t first, const Array& logits, const int32_t* chunk_targets) {
    call.launch(SoftmaxStatsBackward{shard_of(call, logits, chunk_targets, first_token, temperature),
                                     reinterpret_cast<const SoftmaxStats*>(stats.data) + first,
                                     reinterpret_cast<const SoftmaxStats*>(grads.data) + first});
    head.backward_chunk(first, logits, grad_hidden, sink.wanted());
  });
  finish_weight_gradient(call, head.buffer(), head.hidden(), head.partial(), nullptr, sink);
  return call.result(grad_hidden);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<cross_entropy_forward>(
      library,
      "cross_entropy_forward(Tensor hidden, Tensor weight, Tensor? lora_b, Tensor targets, Tensor? "
      "token_weights, float smoothing, int chunk_rows, bool needs_grad_hidden, "
      "bool needs_grad_weight, bool needs_grad_lora_b) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  define<cross_entropy_backward>(
      library,
      "cross_entropy_backward(Tensor scale, Tensor? hidden, Tensor grad_hidden, Tensor? last_chunk, Tensor "
      "partial, int vocabulary, int hidden_size, Tensor(a!)[] sinks, int[] modes) -> Tensor");
  define<softmax_stats_forward>(library,
                                "softmax_stats_forward(Tensor hidden, Tensor weight, Tensor targets, int "
                                "first_token, float temperature, int chunk_rows) -> Tensor");
  define<softmax_stats_backward>(library,
                                 "softmax_stats_backward(Tensor grad_stats, Tensor stats, Tensor hidden, "
                                 "Tensor weight, Tensor targets, int first_token, float temperature, int "
                                 "chunk_rows, Tensor(a!)[] sinks, int[] modes) -> Tensor");
}

}  // namespace tigon
