#include "layers/attention/kernels.h"

#include <algorithm>

#include "core/kernel_table.h"
#include "kernels/attention/sm80/attention.h"
#include "kernels/attention/sm90/attention.h"
#include "layers/attention/cudnn.h"
#include "layers/attention/flash.h"
#include "layers/rows.h"

namespace tigon {
namespace {

enum class Path { plain, flash, sm80, sm90 };

Path path_for(const Call& call, const AttentionInputs& inputs) {
  if (call.gpu() == nullptr || inputs.q.dtype == DType::f32 || inputs.q.rows == 0) return Path::plain;
#ifdef TIGON_WITH_CUDA
  if (tiled_attention_supports(kernel_for(inputs, {}, nullptr))) {
    if (runs_sm90(Operator::attention, *call.gpu())) return Path::sm90;
    // This row of the kernel table also serves the passes that cuDNN declines.
    if (inputs.head_dim <= kMaxSm80HeadDim) return Path::sm80;
  }
#endif
  return Path::flash;
}

template <class Op>
void run_with_scratch([[maybe_unused]] const Call& call, [[maybe_unused]] Op op) {
#ifdef TIGON_WITH_CUDA
  const auto scratch = call.empty<int32_t>({scratch_size(op)});
  op.scratch = scratch.data;
  run(op, *call.gpu());
#endif
}

int splits_for([[maybe_unused]] const Call& call, [[maybe_unused]] Path path,
               [[maybe_unused]] const AttentionInputs& inputs, [[maybe_unused]] bool deterministic) {
#ifdef TIGON_WITH_CUDA
  // Splits accumulate the gradients of k and v in the rows of q's, of which a forest has too few.
  if (!deterministic && inputs.forest == nullptr) {
    const Attention op = kernel_for(inputs, {}, nullptr);
    return path == Path::sm80 ? sm80_splits(op, inputs.max_seqlen, *call.gpu())
                              : balanced_splits(op, inputs.max_seqlen, /*min_splits=*/1, *call.gpu());
  }
#endif
  return 1;
}

// Allocates what AttentionPreprocess writes. One matrix holds all the gradients that are accumulated.
Epilogue empty_preprocess(const Call& call, const AttentionInputs& inputs, const Array& out, int splits) {
  const int64_t width = (accumulates_grad_q(kernel_for(inputs, {}, nullptr)) ? inputs.q.cols : 0) +
                        (splits > 1 ? 2 * inputs.k.cols : 0);
  const auto deltas = call.empty<float>({out.cols / inputs.head_dim, out.rows});
  const Array accumulators = call.empty(out.rows, width, DType::f32);
  return {.pass = {.preprocess = {out, inputs.head_dim, deltas.data, accumulators}},
          .inputs = {out},
          .deltas = deltas,
          .accumulators = accumulators};
}

AttentionInputs with_keys_of_tokens(const Call& call, AttentionInputs inputs) {
  inputs.k = copy_rows(call, inputs.forest->tokens, inputs.k);
  inputs.v = copy_rows(call, inputs.forest->tokens, inputs.v);
  return inputs;
}

std::tuple<Tensor, Tensor> attend(const Call& call, const AttentionInputs& inputs) {
  if (auto results = cudnn_forward(call, inputs)) return *results;
  const Path path = path_for(call, inputs);
  if (path == Path::flash) return flash_forward(call, inputs);
  const Array out = call.empty(inputs.q.rows, inputs.q.cols, inputs.q.dtype);
  const auto lse = call.empty<float>({out.cols / inputs.head_dim, out.rows});
  const Attention op = kernel_for(inputs, out, lse.data);
  if (path == Path::plain) call.launch(op);
  if (path == Path::sm80) run_with_scratch(call, Sm80Attention{{op}});
  if (path == Path::sm90) run_with_scratch(call, Sm90Attention{{op}});
  return {call.result(out), lse.tensor()};
}

AttentionGradients attend_backward(const Call& call, const AttentionInputs& inputs,
                                   const AttentionBackwardInputs& backward,
                                   const AttentionGradients& destinations) {
  if (auto grads = cudnn_backward(call, inputs, backward, destinations)) return *grads;
  const Path path = path_for(call, inputs);
  if (path == Path::flash)
    return flash_backward(call, inputs, backward.out, backward.lse.tensor(), backward.grad_out);
  const Attention forward = kernel_for(inputs, backward.out, backward.lse.data);
  if (path == Path::plain) {
    call.launch(
        AttentionBackward{forward, backward.grad_out, destinations.q, destinations.k, destinations.v});
    return destinations;
  }
  const int splits = splits_for(call, path, inputs, backward.deterministic);
  const Epilogue buffers =
      backward.preprocessed ? *backward.preprocessed : empty_preprocess(call, inputs, backward.out, splits);
#ifdef TIGON_WITH_CUDA
  if (!backward.preprocessed) run(buffers.pass.preprocess, backward.grad_out, *call.gpu());
#endif
  AttentionGradients grads = destinations;
  int64_t column = 0;
  const auto accumulate = [&](Array& grad) {
    grad = buffers.accumulators.columns(column, grad.cols);
    column += grad.cols;
  };
  if (accumulates_grad_q(forward)) accumulate(grads.q);
  if (splits > 1) {
    accumulate(grads.k);
    accumulate(grads.v);
  }
  const TiledAttentionBackward op{
      forward, backward.grad_out, buffers.deltas.data, backward.deterministic, splits, grads.q, grads.k,
      grads.v};
  path == Path::sm90 ? run_with_scratch(call, Sm90AttentionBackward{op})
                     : run_with_scratch(call, Sm80AttentionBackward{op});
  return grads;
}

}  // namespace

Attention kernel_for(const AttentionInputs& inputs, const Array& out, float* lse) {
  return {.q = inputs.q,
          .k = inputs.k,
          .v = inputs.v,
          .cu_seqlens = inputs.cu_seqlens.data,
          .num_seqs = inputs.cu_seqlens.size - 1,
          .head_dim = inputs.head_dim,
          .scale = static_cast<float>(inputs.scale),
          .causal = inputs.causal,
          .out = out,
          .lse = lse,
          .cu_seqlens_q = inputs.cu_seqlens_q.data};
}

AttentionInputs attention_inputs(const Call& call, const LayerBatch& batch, const Array& q, const Array& k,
                                 const Array& v, int64_t head_dim, double scale, bool causal) {
  const int64_t tokens = batch.forest ? batch.forest->tokens.rows.numel() : q.rows;
  AttentionInputs inputs{
      q,        k,     v,     checked_cu_seqlens(call, batch.cu_seqlens.value(), tokens), batch.max_seqlen,
      head_dim, scale, causal};
  if (!batch.forest) return inputs;
  call.require(causal, "samples can share rows only under a causal mask");
  inputs.cu_seqlens_q = checked_cu_seqlens(call, batch.forest->cu_rows, q.rows);
  call.require(inputs.cu_seqlens_q.size == inputs.cu_seqlens.size, "cu_rows and cu_seqlens differ in length");
  inputs.forest = &*batch.forest;
  return inputs;
}

void require_valid_gqa(const Call& call, int64_t heads, int64_t kv_heads) {
  call.require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0, heads, " query heads cannot share ",
               kv_heads, " KV heads evenly");
}

Values<int32_t> checked_cu_seqlens(const Call& call, const Tensor& tensor, int64_t tokens) {
  auto cu_seqlens = call.values<int32_t>(tensor, "cu_seqlens");
  call.require(cu_seqlens.size >= 1, "cu_seqlens is empty, but must hold 0 and each sequence's end");
  // On a GPU this check would need a device-to-host copy. Boundaries.from_lengths builds valid offsets.
  if (call.gpu() == nullptr) {
    const int32_t* end = cu_seqlens.data + cu_seqlens.size;
    call.require(
        cu_seqlens.data[0] == 0 && end[-1] == tokens && std::is_sorted<const int32_t*>(cu_seqlens.data, end),
        "cu_seqlens must rise from 0 to the ", tokens, " tokens, but ends at ", end[-1]);
  }
  return cu_seqlens;
}

std::tuple<Tensor, Tensor> run_attention(const Call& call, const AttentionInputs& inputs) {
  return attend(call, inputs.forest != nullptr ? with_keys_of_tokens(call, inputs) : inputs);
}

std::optional<Epilogue> preprocess_epilogue(const Call& call, const AttentionInputs& inputs, const Array& out,
                                            bool deterministic) {
  if (path_for(call, inputs) != Path::sm90) return std::nullopt;
  return empty_preprocess(call, inputs, out, splits_for(call, Path::sm90, inputs, deterministic));
}

AttentionGradients run_attention_backward(const Call& call, const AttentionInputs& inputs,
                                          const AttentionBackwardInputs& backward,
                                          const AttentionGradients& destinations) {
  if (inputs.forest == nullptr) return attend_backward(call, inputs, backward, destinations);
  const AttentionInputs copied = with_keys_of_tokens(call, inputs);
  const auto empty = [&] { return call.empty(copied.k.rows, copied.k.cols, copied.k.dtype); };
  const AttentionGradients grads =
      attend_backward(call, copied, backward, {destinations.q, empty(), empty()});
  sum_copies(call, inputs.forest->tokens, grads.k, destinations.k);
  sum_copies(call, inputs.forest->tokens, grads.v, destinations.v);
  return {grads.q, destinations.k, destinations.v};
}

void rotate_backward(const Call& call, const Rotation& rotation, const AttentionGradients& grads,
                     const Matrix& grad_qk, Sinks& sinks) {
  const Sink q_sink = sinks.take(rotation.q_weight);
  const Sink k_sink = sinks.take(rotation.k_weight);
  const int64_t slices =
      call.gpu() != nullptr ? int64_t{2} * call.gpu()->multiprocessors : grad_qk.rows / 16 + 1;
  const Array partials =
      q_sink.wanted() || k_sink.wanted() ? call.empty(slices, 2 * rotation.head_dim, DType::f32) : Array{};
  call.launch(RotateBackward{rotation, grads.q, grads.k, grad_qk, partials});
  if (partials.owner) sum_rows(call, partials, q_sink, k_sink);
}

}  // namespace tigon
