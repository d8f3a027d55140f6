// The LM head and its loss with no pass over the logits (kernels/softmax/unnormalized.h), for batches of
// several chunks. `cross_entropy_backward` in loss.cpp scales the gradients that it returns.
//
// In bf16 the backward GEMMs leave out each row's target. Its term is the largest, so it is added in fp32: to
// the hidden states' gradient as that is normalised, and to the sum of the weight's gradient over the chunks.
//
// In FP8 the GEMMs take as much of that term as E5M2 holds, and only the remainder is added so. Over many
// rows a token's probabilities and labels nearly cancel, and their rounding errors cancel only if both meet
// the same rounded operand. Probabilities are E5M2 in both GEMMs, because E4M3 would flush their long tail to
// zero.
#include <array>

#include "core/access.h"
#include "kernels/gather/gather.h"
#include "kernels/softmax/unnormalized.h"
#include "layers/fp8/projection.h"

namespace tigon {
namespace {

// A chunk of rows, with what NormalizeRows computes for them.
struct Chunk {
  const int32_t* targets;
  Array exponentials;
  Array scaled_hidden;
  Values<float> factors;
  float* remainders;
  Values<float> amaxes;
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
                            .remainders = chunk.remainders,
                            .scaled_hidden = chunk.scaled_hidden,
                            .amaxes = chunk.amaxes.data});
}

// out = a x weights, without the scales of a's rows. K is the vocabulary, and most of its terms are too small
// for the tensor cores' 14 bits, so this takes torch's GEMM, which moves its partial sums to fp32 as it goes.
void fp8_dgrad(const Call& call, const Fp8Operand& a, Fp8Weights& weights, const Array& out) {
  const int64_t k = weights.rows();
  if (call.gpu() == nullptr) {
    const Array values = call.empty(a.count, k, DType::f32);
    call.launch(CastFromFp8{.data = a.rowwise.data, .format = Fp8::e5m2, .values = values});
    return gemm(call, values, weights.dequantized(/*is_columnwise=*/false, DType::f32), /*transposed=*/false,
                {}, out);
  }
  const auto weight_scale = call.empty<float>({1});
  const auto one = call.empty<float>({1});
  call.launch(GemmScales{weights.amaxes(), Fp8::e4m3, nullptr, 1, 1, weight_scale.data, one.data});
  scaled_mm({view_bytes(a.rowwise, 0, kE5m2, {a.count, k}, {k, 1}), one.tensor()},
            {view_bytes(weights.fp8_data(/*is_columnwise=*/true), 0, kE4m3, {k, out.cols}, {1, k}),
             weight_scale.tensor()},
            /*fast_accumulation=*/false, out);
}

// Runs the wgrad GEMM, and the dgrad GEMM if `unnormalized` is present.
void fp8_gemms(const Call& call, const Chunk& chunk, Fp8Weights& weights, const Array& unnormalized,
               const Sink& sum) {
  Fp8Operand x = Fp8Operand::of(chunk.scaled_hidden);
  x.cast_to_fp8(call, /*needs_rowwise=*/false, /*needs_columnwise=*/true);
  Fp8Operand grad{.values = chunk.exponentials, .amaxes = chunk.amaxes};
  CastToFp8 cast = grad.allocate(call, unnormalized.owner.has_value(), /*needs_columnwise=*/true);
  grad.prepare_prescaling(call, cast, x, chunk.amaxes.data);
  cast.rowwise_format = Fp8::e5m2;
  call.launch(cast);
  if (unnormalized.owner) fp8_dgrad(call, grad, weights, unnormalized);
  const Fp8WgradTerm term{grad.columnwise.data, grad.prescaled_amax.data, x.columnwise.data, nullptr,
                          x.count};
  sum_fp8_wgrads(call, {&term, 1}, weights.rows(), 0, {}, sum);
}

// Computes the chunk's part of both gradients. Either may be absent, but not `sum` in FP8.
void backward(const Call& call, const Chunk& chunk, const Array& weight,
              std::optional<Fp8Weights>& fp8_weights, const Array& grad_hidden, const Sink& sum) {
  const Array unnormalized =
      grad_hidden.owner ? call.empty(grad_hidden.rows, weight.cols, DType::f32) : Array{};
  if (fp8_weights) {
    fp8_gemms(call, chunk, *fp8_weights, unnormalized, sum);
  } else {
    if (grad_hidden.owner) gemm(call, chunk.exponentials, weight, /*transposed=*/false, {}, unnormalized);
    wgrad(call, chunk.exponentials, chunk.scaled_hidden, sum);
  }
  if (!grad_hidden.owner) return;
  call.launch(FinishHiddenGradient{.unnormalized = unnormalized,
                                   .weight = weight,
                                   .targets = chunk.targets,
                                   .factors = chunk.factors.data,
                                   .remainders = chunk.remainders,
                                   .amaxes = chunk.amaxes.data,
                                   .grad = grad_hidden});
}

// sum[targets[r]] += remainders[r] * hidden[r]
void add_target_terms(const Call& call, const Array& hidden, const Tensor& targets, const float* remainders,
                      const Array& sum) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  std::array stack{from(targets), from(std::optional(true)), from(int64_t{0}), from(false)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::sort", "stable", stack.data(), TORCH_ABI_VERSION));
  const auto sorted = call.values<int32_t>(to<Tensor>(stack[0]), "the sorted targets");
  const auto order = call.values<int64_t>(to<Tensor>(stack[1]), "the targets' order");
  call.launch(ScatterRows{
      .rows = hidden, .sorted_index = sorted.data, .order = order.data, .weights = remainders, .table = sum});
}

// Returns each row's [loss, correct], and the gradients of the hidden states and the weight. The weight's is
// in fp32, or with `fp8` in the inputs' dtype.
std::tuple<Tensor, Tensor, Tensor> unnormalized_cross_entropy(
    const Tensor& hidden_in, const Tensor& weight_in, const Tensor& targets_in,
    const OptionalTensor& token_weights, int64_t chunk_rows, bool fp8, bool needs_grad_hidden,
    bool needs_grad_weight) {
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
  call.require(needs_grad_weight || !fp8, "only a head that trains runs in FP8");
  const auto targets = call.values<int32_t>(targets_in, "targets", rows);
  const auto weights = call.values<float>(token_weights, "token_weights", rows);
  std::optional<Fp8Weights> fp8_weights;
  if (fp8)
    fp8_weights.emplace(call, Fp8Recipe{.kernels = Kernels::torch}, std::vector{weight}, 1, std::nullopt);

  const auto results = call.empty<float>({rows, 2});
  const auto remainders = call.empty<float>({rows});
  const Array grad_hidden = needs_grad_hidden ? call.empty(rows, hidden.cols, dtype) : Array{};
  const Array sum =
      needs_grad_weight ? call.empty(weight.rows, weight.cols, fp8 ? dtype : DType::f32) : Array{};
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
                      .remainders = remainders.data + first,
                      .amaxes = fp8 ? call.empty<float>({count}) : Values<float>{}};
    forward(call, hidden.row_range(first, count), weight, token_weights ? weights.data + first : nullptr,
            chunk, results.data + 2 * first, repeats.data + first / chunk_rows);
    backward(call, chunk, weight, fp8_weights,
             needs_grad_hidden ? grad_hidden.row_range(first, count) : Array{},
             {sum, /*accumulate=*/first > 0});
  }
  if (needs_grad_weight) add_target_terms(call, hidden, targets.tensor(), remainders.data, sum);
  return {results.tensor(), call.result(grad_hidden), call.result(sum)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<unnormalized_cross_entropy>(
      library,
      "unnormalized_cross_entropy(Tensor hidden, Tensor weight, Tensor targets, Tensor? token_weights, int "
      "chunk_rows, bool fp8, bool needs_grad_hidden, bool needs_grad_weight) -> (Tensor, Tensor, Tensor)");
}

}  // namespace tigon
