#include "layers/fp8/projection.h"

#include <algorithm>

#include "core/access.h"
#include "kernels/add/add.h"
#include "layers/fp8/per_token.h"
#include "layers/linear/projection.h"

namespace tigon {
namespace {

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
  Array values = call.empty(rows, cols, emulation_dtype(call));
  op.values = values;
  call.launch(op);
  return values;
}

}  // namespace

Fp8Projection::Fp8Projection(const Call& call, const std::string& recipe, std::vector<Segment> segments,
                             const Groups& groups, DType dtype, const OptionalTensor& copy)
    : call_(call),
      recipe_(Fp8Recipe::named(call, recipe, groups.offsets != nullptr)),
      segments_(std::move(segments)),
      groups_(groups),
      dtype_(dtype),
      weights_(call, recipe_, weights_of(segments_), groups.count, copy),
      lora_(call, segments_, groups, dtype),
      width_(segments_.back().first_column + segments_.back().width) {
  call.require(dtype == DType::bf16 || (dtype == DType::f32 && call.gpu() == nullptr), "activations are ",
               name_of(dtype), ", but FP8 needs bfloat16. Load the model in bfloat16, or use its autocast.");
}

bool Fp8Projection::can_gather_rows() const {
  // MXFP8's cast gathers on every device, but the adapters' GEMMs do not.
  return recipe_.is_mx ? !has_adapters() : recipe_.kernels == Kernels::sm90 && !lora_.has_dropout();
}

bool Fp8Projection::fuses(Activation kind, int64_t activated_width) const {
  const bool has_bias =
      std::ranges::any_of(segments_, [](const Segment& each) { return each.bias.present(); });
  return recipe_.kernels == Kernels::sm90 && kind == Activation::swiglu &&
         activated_width % kSwigluAlignment == 0 && !lora_.has_dropout() && !has_bias;
}

bool Fp8Projection::records_amaxes(Activation kind) const {
  return !recipe_.is_mx && kind == Activation::swiglu && dtype_ == DType::bf16;
}

void Fp8Projection::take_sinks(Sinks& sinks) {
  for (Segment& segment : segments_) segment.take_sinks(sinks);
}

bool Fp8Projection::trains_weights() const {
  return std::ranges::any_of(segments_, [](const Segment& each) { return each.weight_sink.wanted(); });
}

void Fp8Projection::cast(Fp8Operand& operand, bool needs_rowwise, bool needs_columnwise,
                         const Fp8Operand* input) {
  if (!needs_rowwise && !needs_columnwise) return;
  if (recipe_.is_mx) return mx_rows(operand.count).cast(operand, needs_rowwise, needs_columnwise);
  operand.cast_to_fp8(call_, needs_rowwise, needs_columnwise, input, recipe_.is_plain_transpose());
}

Fp8Operand Fp8Projection::saved_input(const OptionalTensor& columnwise, const OptionalTensor& amaxes,
                                      int64_t count) {
  Fp8Operand x{.values = {{.rows = count, .cols = in_features()}}};
  if (!columnwise || columnwise->dim() == 1) return x;
  const int64_t rows =
      recipe_.is_plain_transpose() ? PlainTranspose::padded(count).rows : round_up(count, kFp8TileRows);
  const int64_t bytes =
      recipe_.is_mx ? mx_rows(count).layout(in_features()).bytes(true) : rows * in_features();
  x.columnwise = call_.values<uint8_t>(columnwise, "the saved input", bytes);
  x.amaxes = call_.values<float>(amaxes, "the saved input's amaxes", recipe_.is_mx ? 0 : count);
  return x;
}

Array Fp8Projection::forward(const Fp8Operand& x, const Array& residual) {
  const bool fuses_residual = recipe_.kernels == Kernels::sm90 && residual.dtype == dtype_;
  Array y =
      gemm(x, /*is_dgrad=*/false, lora_.forward_term(x.gathered()), fuses_residual ? residual : Array{});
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
    sm90_gemm(x, {.amaxes = output.amaxes.data, .activated = output.values}, lora_.forward_term(x.gathered()),
              input);
    return {input, output};
  }
  const Array input = forward(x);
  if (records_amaxes(kind)) return {saves_input ? input : Array{}, swiglu_with_amaxes({.x = input}, inner)};
  const Array output = call_.empty(x.count, inner, dtype_);
  call_.launch(ActivationForward{kind, input, output});
  return {saves_input ? input : Array{}, Fp8Operand::of(output)};
}

Array Fp8Projection::dgrad(const Fp8Operand& grad_y) {
  Array grad_x = gemm(grad_y, /*is_dgrad=*/true, lora_.backward_term(grad_y.gathered()));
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
  sm90_gemm(grad_y, {.backward = true, .amaxes = gradient.amaxes.data},
            lora_.backward_term(grad_y.gathered()), gradient.values);
  return gradient;
}

Fp8Projection::ActivationGradient Fp8Projection::dgrad_through_activation(Activation kind, const Array& x,
                                                                          const Fp8Operand& grad_y) {
  if (fuses(kind, in_features())) {
    ActivationGradient result{empty_with_zero_amaxes(x.rows, x.cols),
                              has_adapters() ? call_.empty(x.rows, in_features(), dtype_) : Array{}};
    sm90_gemm(grad_y,
              {.backward = true,
               .epilogue_input = x,
               .amaxes = result.gradient.amaxes.data,
               .activated = result.activated},
              lora_.backward_term(grad_y.gathered()), result.gradient.values);
    return result;
  }
  // The activation's backward pass overwrites its output's gradient with the recomputed output.
  const Array buffer = dgrad(grad_y);
  Array activated;
  if (has_adapters()) activated = buffer;
  if (records_amaxes(kind))
    return {swiglu_with_amaxes({.x = x, .grad_y = buffer, .y = activated}, x.cols), activated};
  const Array grad_x = call_.empty(x.rows, x.cols, dtype_);
  call_.launch(ActivationBackward{kind, x, buffer, grad_x, activated});
  return {Fp8Operand::of(grad_x), activated};
}

void Fp8Projection::adapter_and_bias_gradients(const Fp8Operand& grad_y, const Fp8Operand& x) {
  if (has_adapters()) lora_.parameter_gradients(grad_y.gathered(), x.gathered());
  for (const Segment& segment : segments_) sum_rows(call_, segment.part_of(grad_y.values), segment.bias_sink);
}

void Fp8Projection::wgrad(const Fp8Operand& grad_y, const Fp8Operand& x) {
  const Fp8WgradTerm term{grad_y.columnwise.data, grad_y.prescaled_amax.data, x.columnwise.data,
                          groups_.offsets, x.count};
  for (const auto& [first, sink] : joined_weight_sinks(segments_)) {
    call_.require(x.columnwise.owner.has_value(), kInputNotSaved);
    if (x.count == 0) {
      if (!sink.accumulate) fill_zero(sink.gradient.tensor());
    } else if (recipe_.is_mx) {
      mx_rows(x.count).wgrad(recipe_.kernels, grad_y, x, first, sink);
    } else if (recipe_.kernels == Kernels::torch) {
      tensorwise_wgrad(call_, grad_y, x, first, sink);
    } else {
      sum_fp8_wgrads(call_, {&term, 1}, width_, first, {nullptr, groups_.count, groups_.by_size}, sink);
    }
  }
}

Fp8Operand Fp8Projection::swiglu_with_amaxes(SwigluWithAmax op, int64_t cols) const {
  Fp8Operand result{.values = call_.empty(op.x.rows, cols, dtype_),
                    .amaxes = call_.empty<float>({op.x.rows})};
  op.out = result.values;
  op.amaxes = result.amaxes.data;
  call_.launch(op);
  return result;
}

Array Fp8Projection::gemm(const Fp8Operand& a, bool is_dgrad, const LoraTerm& lora, const Array& residual) {
  if (recipe_.kernels == Kernels::torch && a.count > 0) return torch_gemm(a, is_dgrad, lora);
  Array out = call_.empty(a.count, is_dgrad ? in_features() : width_, dtype_);
  if (recipe_.kernels == Kernels::sm90) {
    sm90_gemm(a, {.backward = is_dgrad, .epilogue_input = residual}, lora, out);
  } else if (a.count > 0) {
    const Array values = recipe_.is_mx ? mx_rows(a.count).dequantized(a.rowwise, false, a.values.cols)
                                       : dequantized(call_, {.data = a.rowwise.data, .amaxes = a.amaxes.data},
                                                     a.count, a.values.cols);
    grouped_gemm(call_, groups_, {values}, weights_.dequantized(is_dgrad, values.dtype), !is_dgrad, lora,
                 out);
  }
  return out;
}

Array Fp8Projection::torch_gemm(const Fp8Operand& a, bool is_dgrad, const LoraTerm& lora) {
  Array out = recipe_.is_mx ? mx_rows(a.count).scaled_gemm(a, weights_, is_dgrad)
                            : rowwise_gemm(call_, a, weights_, is_dgrad);
  add_lora_term(call_, groups_, lora, /*transposed=*/!is_dgrad, out);
  return out;
}

void Fp8Projection::sm90_gemm(const Fp8Operand& a, Fp8Gemm op, const LoraTerm& lora, const Array& out) {
  if (a.count == 0) return;
  op.a = a.rowwise.data;
  op.a_count = a.values.rows;
  op.k = a.values.cols;
  op.a_rows = a.index;
  op.a_amaxes = a.amaxes.data;
  op.weights = weights_.fp8_data(op.backward).data;
  op.weight_amaxes = weights_.amaxes();
  op.groups = groups_;
  op.lora = lora.view();
  op.out = out;
  run_on_hopper(call_, op);
}

const MxRows& Fp8Projection::mx_rows(int64_t count) {
  return mx_rows_ ? *mx_rows_ : mx_rows_.emplace(call_, groups_, count);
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
  const bool is_hopper = call.gpu() != nullptr && runs_sm90(Operator::fp8_grouped_gemm, *call.gpu());
  const bool uses_fp8_kernel = is_hopper && out.dtype != DType::f16 && all_aligned({out}, 8);
  for (; !terms.empty(); sink.accumulate = true) {
    const auto batch = terms.first(uses_fp8_kernel ? smaller<size_t>(terms.size(), kMaxFp8Terms) : 1);
    terms = terms.subspan(batch.size());
    if (uses_fp8_kernel) {
      run_on_hopper(call, Fp8Wgrad{batch, gradient_cols, first_col, groups, sink.accumulate, out});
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
