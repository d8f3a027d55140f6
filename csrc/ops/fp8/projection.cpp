#include "ops/fp8/projection.h"

#include <algorithm>

#include "core/access.h"
#include "core/kernel_table.h"
#include "kernels/add/add.h"
#include "ops/linear/projection.h"

namespace tigon {
namespace {

bool is_hopper(const Call& call) {
  return call.gpu() != nullptr && runs_sm90(Operator::fp8_gemm, *call.gpu());
}

template <class Op>
void run_on_hopper([[maybe_unused]] const Call& call, [[maybe_unused]] const Op& op) {
#ifdef TIGON_WITH_CUDA
  run(op, *call.gpu());
#endif
}

std::vector<Array> weights_of(const std::vector<Segment>& segments) {
  std::vector<Array> weights(segments.size());
  std::ranges::transform(segments, weights.begin(), &Segment::weight);
  return weights;
}

Array dequantized(const Call& call, CastFromFp8 op, int64_t rows, int64_t cols) {
  Array values = call.empty(rows, cols, call.gpu() != nullptr ? DType::bf16 : DType::f32);
  op.values = values;
  call.launch(op);
  return values;
}

}  // namespace

Fp8Projection::Fp8Projection(const Call& call, std::vector<Segment> segments, const Groups& groups,
                             DType dtype, const OptionalTensor& copy)
    : call_(call),
      segments_(std::move(segments)),
      groups_(groups),
      dtype_(dtype),
      weights_(call, weights_of(segments_), groups.count, copy),
      lora_(call, segments_, groups, dtype),
      width_(segments_.back().first_column + segments_.back().width) {
  call.require(dtype == DType::bf16 || (dtype == DType::f32 && call.gpu() == nullptr), "activations are ",
               name_of(dtype), ", but FP8 needs bfloat16. Load the model in bfloat16, or use its autocast.");
}

bool Fp8Projection::can_gather_rows() const { return is_hopper(call_) && !lora_.has_dropout(); }

bool Fp8Projection::fuses(Activation kind, int64_t activated_width) const {
  const bool has_bias =
      std::ranges::any_of(segments_, [](const Segment& each) { return each.bias.present(); });
  return is_hopper(call_) && kind == Activation::swiglu && activated_width % kSwigluAlignment == 0 &&
         !lora_.has_dropout() && !has_bias;
}

void Fp8Projection::take_sinks(Sinks& sinks) {
  for (Segment& segment : segments_) segment.take_sinks(sinks);
}

bool Fp8Projection::trains_weights() const {
  return std::ranges::any_of(segments_, [](const Segment& each) { return each.weight_sink.wanted(); });
}

Array Fp8Projection::forward(const Fp8Operand& x, const Array& residual) {
  const bool fuses_residual = is_hopper(call_) && residual.dtype == dtype_;
  Array y = call_.empty(x.count, width_, dtype_);
  gemm(x, {.epilogue_input = fuses_residual ? residual : Array{}}, lora_.forward_term(x.gathered()), y);
  for (const Segment& segment : segments_) {
    if (!segment.bias.owner) continue;
    call_.launch(Add{.a = segment.part_of(y), .b = segment.bias.repeated(y.rows), .out = segment.part_of(y)});
  }
  if (!residual.owner || fuses_residual) return y;
  Array sum = residual.dtype == dtype_ ? y : call_.empty(y.rows, width_, residual.dtype);
  call_.launch(Add{.a = y, .b = residual, .out = sum});
  return sum;
}

std::pair<Array, Fp8Operand> Fp8Projection::forward_with_activation(Activation kind, const Fp8Operand& x,
                                                                    bool saves_input) {
  const int64_t inner = activated_width(call_, kind, width_);
  if (fuses(kind, inner)) {
    const Array input = saves_input ? call_.empty(x.count, width_, dtype_) : Array{};
    const Fp8Operand output = empty_with_zero_amaxes(x.count, inner);
    gemm(x, {.amaxes = output.amaxes.data, .activated = output.values}, lora_.forward_term(x.gathered()),
         input);
    return {input, output};
  }
  const Array input = forward(x);
  const Array output = call_.empty(x.count, inner, dtype_);
  call_.launch(ActivationForward{kind, input, output});
  return {saves_input ? input : Array{}, Fp8Operand::of(output)};
}

Array Fp8Projection::dgrad(const Fp8Operand& grad_y) {
  Array grad_x = call_.empty(grad_y.count, in_features(), dtype_);
  gemm(grad_y, {.backward = true}, lora_.backward_term(grad_y.gathered()), grad_x);
  lora_.add_dropout_dgrad(grad_y.gathered(), grad_x);
  return grad_x;
}

Fp8Operand Fp8Projection::dgrad_with_amaxes(const Fp8Operand& grad_y) {
  if (grad_y.index == nullptr) {
    Fp8Operand gradient = Fp8Operand::of(dgrad(grad_y), groups_);
    gradient.amaxes = call_.empty<float>({gradient.count});
    call_.launch(RowAmax{gradient.values, gradient.valid_rows, gradient.amaxes.data});
    return gradient;
  }
  Fp8Operand gradient = empty_with_zero_amaxes(grad_y.count, in_features());
  gemm(grad_y, {.backward = true, .amaxes = gradient.amaxes.data}, lora_.backward_term(grad_y.gathered()),
       gradient.values);
  return gradient;
}

Fp8Projection::ActivationGradient Fp8Projection::dgrad_through_activation(Activation kind, const Array& x,
                                                                          const Fp8Operand& grad_y) {
  if (fuses(kind, in_features())) {
    ActivationGradient result{empty_with_zero_amaxes(x.rows, x.cols),
                              has_adapters() ? call_.empty(x.rows, in_features(), dtype_) : Array{}};
    gemm(grad_y,
         {.backward = true,
          .epilogue_input = x,
          .amaxes = result.gradient.amaxes.data,
          .activated = result.activated},
         lora_.backward_term(grad_y.gathered()), result.gradient.values);
    return result;
  }
  // The activation's backward pass overwrites its output's gradient with the recomputed output.
  const Array buffer = dgrad(grad_y);
  const Array grad_x = call_.empty(x.rows, x.cols, dtype_);
  call_.launch(ActivationBackward{kind, x, buffer, grad_x, has_adapters() ? buffer : Array{}});
  return {Fp8Operand::of(grad_x), has_adapters() ? buffer : Array{}};
}

void Fp8Projection::adapter_and_bias_gradients(const Fp8Operand& grad_y, const Fp8Operand& x) {
  if (has_adapters()) lora_.parameter_gradients(grad_y.gathered(), x.gathered());
  for (const Segment& segment : segments_) sum_rows(call_, segment.part_of(grad_y.values), segment.bias_sink);
}

void Fp8Projection::wgrad(const Fp8Operand& grad_y, const Fp8Operand& x) {
  const Fp8WgradTerm term{grad_y.columnwise.data, grad_y.prescaled_amax.data, x.columnwise.data, nullptr,
                          x.count};
  for (const auto& [first, sink] : joined_weight_sinks(segments_))
    sum_fp8_wgrads(call_, {&term, 1}, width_, first, {}, sink);
}

void Fp8Projection::gemm(const Fp8Operand& a, Fp8Gemm op, const LoraTerm& lora, const Array& out) {
  if (a.count == 0) return;
  if (!is_hopper(call_)) {
    const Array a_values =
        dequantized(call_, {.data = a.rowwise.data, .amaxes = a.amaxes.data}, a.count, a.values.cols);
    return grouped_gemm(call_, groups_, {a_values}, weights_.dequantized(op.backward, a_values.dtype),
                        !op.backward, lora, out);
  }
  op.a = a.rowwise.data;
  op.a_count = a.values.rows;
  op.k = a.values.cols;
  op.a_rows = a.index;
  op.a_amaxes = a.amaxes.data;
  op.weights = weights_.fp8_data(op.backward);
  op.weight_amaxes = weights_.amaxes();
  op.groups = groups_;
  op.lora = lora.view();
  op.out = out;
  run_on_hopper(call_, op);
}

Fp8Operand Fp8Projection::empty_with_zero_amaxes(int64_t rows, int64_t cols) const {
  const auto amaxes = call_.empty<float>({rows});
  fill_zero(amaxes.tensor());
  return {
      .values = call_.empty(rows, cols, dtype_), .valid_rows = valid_row_count(groups_), .amaxes = amaxes};
}

void sum_fp8_wgrads(const Call& call, std::span<const Fp8WgradTerm> terms, int64_t gradient_cols,
                    int64_t first_col, Groups groups, Sink sink) {
  const Array& out = sink.gradient;
  const bool uses_fp8_kernel = is_hopper(call) && out.dtype != DType::f16 && all_aligned({out}, 8);
  for (; !terms.empty(); sink.accumulate = true) {
    const auto batch = terms.first(uses_fp8_kernel ? smaller<size_t>(terms.size(), kMaxFp8Terms) : 1);
    terms = terms.subspan(batch.size());
    if (uses_fp8_kernel) {
      const auto tile_counter = groups.count > 1 ? call.empty<int32_t>({1}) : Values<int32_t>{};
      if (tile_counter.owner) fill_zero(tile_counter.tensor());
      run_on_hopper(
          call, Fp8Wgrad{batch, gradient_cols, first_col, groups, sink.accumulate, out, tile_counter.data});
      continue;
    }
    const Fp8WgradTerm& term = batch.front();
    const Array gradient = dequantized(call, {term.gradient, true, Fp8::e5m2, term.prescaled_amax, term.rows},
                                       term.rows, gradient_cols);
    groups.offsets = term.offsets;
    grouped_wgrad(call, groups, {gradient.columns(first_col, out.rows / groups.count)},
                  {dequantized(call, {term.input, true}, term.rows, out.cols)}, sink);
  }
}

}  // namespace tigon
