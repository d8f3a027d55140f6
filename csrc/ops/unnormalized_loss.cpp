// The LM head and its loss with no pass over the logits (kernels/softmax/unnormalized.h), for batches of
// several chunks. `cross_entropy_backward` in loss.cpp scales the gradients that it returns.
//
// The backward GEMMs leave out each row's target. Its term is the largest, so it is added in fp32: to the
// hidden states' gradient as that is normalised, and to the sum of the weight's gradient over the chunks.
//
// They do not run in FP8. Over many rows a token's probabilities and labels nearly cancel, so a bias in
// either would remain. Rounding to E5M2 and Hopper's truncating FP8 accumulation each shrink the
// probabilities, but not the labels.
#include <array>

#include "core/access.h"
#include "core/kernel_table.h"
#include "kernels/gather/gather.h"
#include "kernels/softmax/unnormalized.h"
#include "layers/linear/gemm.h"

namespace tigon {
namespace {

// A chunk of rows, with what NormalizeRows computes for them.
struct Chunk {
  const int32_t* targets;
  Array exponentials;
  Array scaled_hidden;
  Values<float> factors;
  float* target_grads;
};

// Fills the chunk, and writes its rows' `results`. `*repeats` must be zero.
void forward(const Call& call, const Array& hidden, const Array& weight, const float* token_weights,
             const Chunk& chunk, float* results, [[maybe_unused]] int32_t* repeats) {
  const auto stats = call.empty<float>({ceil_div(weight.rows, kExpTileCols), hidden.rows, 2});
  const auto target_logits = call.empty<float>({hidden.rows});
  const auto shifts = call.empty<float>({hidden.rows});
  const Exponentials out{chunk.exponentials, chunk.targets, reinterpret_cast<ExpTileStats*>(stats.data),
                         target_logits.data, shifts.data};
  call.on_backend([&]<class Backend>(const Backend& backend) {
    if constexpr (std::is_same_v<Backend, Gpu>) {
      run(ExpGemm{hidden, weight, out}, backend);
      run(CheckShifts{out, repeats}, backend);
      run(ExpGemm{hidden, weight, out, repeats}, backend);
    } else {
      gemm(call, hidden, weight, /*transposed=*/true, {}, chunk.exponentials);
      run(Exponentiate{out}, backend);
    }
  });
  call.launch(NormalizeRows{.exponentials = out,
                            .weights = token_weights,
                            .hidden = hidden,
                            .results = results,
                            .factors = chunk.factors.data,
                            .target_grads = chunk.target_grads,
                            .scaled_hidden = chunk.scaled_hidden});
}

// Computes the chunk's part of both gradients. Either may be absent.
void backward(const Call& call, const Chunk& chunk, const Array& weight, const Array& grad_hidden,
              const Sink& sum) {
  wgrad(call, chunk.exponentials, chunk.scaled_hidden, sum);
  if (!grad_hidden.owner) return;
  const Array unnormalized = call.empty(grad_hidden.rows, weight.cols, DType::f32);
  gemm(call, chunk.exponentials, weight, /*transposed=*/false, {}, unnormalized);
  call.launch(FinishHiddenGradient{.unnormalized = unnormalized,
                                   .weight = weight,
                                   .targets = chunk.targets,
                                   .factors = chunk.factors.data,
                                   .target_grads = chunk.target_grads,
                                   .grad = grad_hidden});
}

// sum[targets[r]] += target_grads[r] * hidden[r]
void add_target_terms(const Call& call, const Array& hidden, const Tensor& targets, const float* target_grads,
                      const Array& sum) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  std::array stack{from(targets), from(std::optional(true)), from(int64_t{0}), from(false)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::sort", "stable", stack.data(), TORCH_ABI_VERSION));
  const auto sorted = call.values<int32_t>(to<Tensor>(stack[0]), "the sorted targets");
  const auto order = call.values<int64_t>(to<Tensor>(stack[1]), "the targets' order");
  call.launch(ScatterRows{.rows = hidden,
                          .sorted_index = sorted.data,
                          .order = order.data,
                          .weights = target_grads,
                          .table = sum});
}

// Returns each row's [loss, correct], and the gradients of the hidden states and the weight. The weight's is
// in fp32.
std::tuple<Tensor, Tensor, Tensor> unnormalized_cross_entropy(
    const Tensor& hidden_in, const Tensor& weight_in, const Tensor& targets_in,
    const OptionalTensor& token_weights, int64_t chunk_rows, bool needs_grad_hidden, bool needs_grad_weight) {
  const Call call("linear_cross_entropy", hidden_in);
  const Array hidden = call.input(hidden_in, "hidden");
  const Array weight = call.cast(call.input(weight_in, "weight", kAnySize, hidden.cols), hidden.dtype);
  const int64_t rows = hidden.rows;
  const DType dtype = hidden.dtype;
  call.require(chunk_rows > 0 && chunk_rows <= rows, "chunk_rows is ", chunk_rows, ", but must be from 1 to ",
               rows);
  const bool is_supported = call.gpu() == nullptr
                                ? dtype != DType::f16
                                : dtype == DType::bf16 && runs_sm90(Operator::dense_gemm, *call.gpu());
  call.require(
      is_supported && all_aligned({hidden, weight}, 8),
      "unnormalized exponentials need a width that is a multiple of 8, and bf16 on Hopper or the CPU");
  const auto targets = call.values<int32_t>(targets_in, "targets", rows);
  const auto weights = call.values<float>(token_weights, "token_weights", rows);

  const auto results = call.empty<float>({rows, 2});
  const auto target_grads = call.empty<float>({rows});
  const Array grad_hidden = needs_grad_hidden ? call.empty(rows, hidden.cols, dtype) : Array{};
  const Array sum = needs_grad_weight ? call.empty(weight.rows, weight.cols, DType::f32) : Array{};
  const Array buffer = call.empty(chunk_rows, round_up(weight.rows, 8), dtype);
  const Array scaled_hidden = needs_grad_weight ? call.empty(chunk_rows, hidden.cols, dtype) : Array{};
  const auto repeats = call.empty<int32_t>({ceil_div(rows, chunk_rows)});
  fill_zero(repeats.tensor());

  for (int64_t first = 0; first < rows; first += chunk_rows) {
    const int64_t count = smaller(chunk_rows, rows - first);
    const Chunk chunk{.targets = targets.data + first,
                      .exponentials = buffer.row_range(0, count).columns(0, weight.rows),
                      .scaled_hidden = needs_grad_weight ? scaled_hidden.row_range(0, count) : Array{},
                      .factors = call.empty<float>({count}),
                      .target_grads = target_grads.data + first};
    forward(call, hidden.row_range(first, count), weight, token_weights ? weights.data + first : nullptr,
            chunk, results.data + 2 * first, repeats.data + first / chunk_rows);
    backward(call, chunk, weight, needs_grad_hidden ? grad_hidden.row_range(first, count) : Array{},
             {sum, /*accumulate=*/first > 0});
  }
  if (needs_grad_weight) add_target_terms(call, hidden, targets.tensor(), target_grads.data, sum);
  return {results.tensor(), call.result(grad_hidden), call.result(sum)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<unnormalized_cross_entropy>(
      library,
      "unnormalized_cross_entropy(Tensor hidden, Tensor weight, Tensor targets, Tensor? token_weights, int "
      "chunk_rows, bool needs_grad_hidden, bool needs_grad_weight) -> (Tensor, Tensor, Tensor)");
}

}  // namespace tigon
