#include "layers/fp8/operands.h"

#include <climits>
#include <utility>

#include "kernels/add/add.h"
#include "kernels/gather/gather.h"

namespace tigon {
namespace {

Matrix as_matrix(const Values<float>& values, int64_t cols) {
  return {values.data, DType::f32, values.size / cols, cols, cols};
}

}  // namespace

Fp8Operand Fp8Operand::of(const Array& values, const Groups& groups) {
  return {.values = values, .valid_rows = valid_row_count(groups)};
}

Fp8Operand Fp8Operand::routed(const Call& call, const Routing& routing, const Array& tokens, bool by_index,
                              bool needs_rowwise) {
  const GatheredRows gathered = routing.permute(tokens, by_index);
  Fp8Operand operand = of(gathered.source, by_index ? Groups{} : routing.groups());
  operand.cast_to_fp8(call, needs_rowwise, false);
  if (!by_index) return operand;
  const auto amaxes = needs_rowwise ? call.empty<float>({gathered.count}) : Values<float>{};
  if (needs_rowwise) {
    call.launch(GatherRows{
        .source = as_matrix(operand.amaxes, 1), .index = gathered.index, .out = as_matrix(amaxes, 1)});
  }
  return {tokens, gathered.index, gathered.count, valid_row_count(routing.groups()), amaxes, operand.rowwise};
}

void Fp8Operand::cast_to_fp8(const Call& call, bool needs_rowwise, bool needs_columnwise,
                             const Fp8Operand* input, bool is_plain_transpose) {
  const bool needs_amaxes = !amaxes.owner;
  const bool prescales = needs_columnwise && !columnwise.owner && input != nullptr;
  CastToFp8 op = allocate(call, needs_rowwise, needs_columnwise, is_plain_transpose);
  if (op.rowwise == nullptr && op.columnwise == nullptr && !prescales) return;
  if (needs_amaxes && !prescales && !is_plain_transpose && op.rowwise != nullptr && op.columnwise != nullptr)
    return call.launch(CastTranspose{values, valid_rows, amaxes.data, op.rowwise, op.columnwise});
  // Prescaled data takes a second pass over the values anyway, which then writes the rowwise data too.
  if (needs_amaxes)
    call.launch(
        RowAmax{values, valid_rows, amaxes.data, prescales ? nullptr : std::exchange(op.rowwise, nullptr)});
  if (prescales) prepare_prescaling(call, op, *input, amaxes.data);
  if (prescales || op.rowwise != nullptr || !rowwise.owner) return call.launch(op);
  if (op.columnwise != nullptr)
    call.launch(
        TransposeFp8{rowwise.data, index, valid_rows, count, values.cols, op.columnwise, op.transpose});
}

CastToFp8 Fp8Operand::allocate(const Call& call, bool needs_rowwise, bool needs_columnwise,
                               bool is_plain_transpose) {
  call.require(count <= INT_MAX / 2, count, " rows are too many for one micro-batch");
  call.require(index == nullptr || rowwise.owner || !(needs_rowwise || needs_columnwise),
               "tokens must be cast to rowwise FP8 before they are gathered");
  if ((needs_rowwise || needs_columnwise) && !amaxes.owner) amaxes = call.empty<float>({count});
  CastToFp8 op{
      .values = values, .index = index, .count = count, .valid_rows = valid_rows, .amaxes = amaxes.data};
  if (needs_columnwise && !columnwise.owner) {
    if (is_plain_transpose) op.transpose = PlainTranspose::padded(count);
    columnwise = call.empty<uint8_t>(is_plain_transpose
                                         ? Shape{values.cols, op.transpose.rows}
                                         : Shape{ceil_div(count, kFp8TileRows), values.cols, kFp8TileRows});
    op.columnwise = columnwise.data;
  }
  if (needs_rowwise && !rowwise.owner) {
    rowwise = call.empty<uint8_t>({count, values.cols});
    op.rowwise = rowwise.data;
  }
  return op;
}

void Fp8Operand::prepare_prescaling(const Call& call, CastToFp8& op, const Fp8Operand& input,
                                    const float* row_amaxes, const float* factors) {
  call.require(input.columnwise.owner.has_value(), kInputNotSaved);
  prescaled_amax = call.empty<float>({1});
  call.launch(PrescaledAmax{row_amaxes, factors, input.amaxes.data, count, prescaled_amax.data});
  op.input_amaxes = input.amaxes.data;
  op.prescaled_amax = prescaled_amax.data;
}

Fp8Weights::Fp8Weights(const Call& call, const Fp8Recipe& recipe, std::vector<Array> weights, int64_t groups,
                       const OptionalTensor& copy)
    : call_(call),
      recipe_(recipe),
      weights_(std::move(weights)),
      groups_(groups),
      cols_(weights_.front().cols) {
  call.require(groups == 1 || (groups > 1 && weights_.size() == 1),
               "expert weights cannot be stacked with other weights");
  const int64_t alignment = recipe.is_mx ? kMxBlock : kFp8TileRows;
  for (const Array& weight : weights_) {
    call.require(weight.rows > 0 && weight.rows % (groups * alignment) == 0 && cols_ % alignment == 0,
                 "a weight is ", weight.rows / groups, " x ", cols_, ", but ", recipe.is_mx ? "MXFP8" : "FP8",
                 " needs multiples of ", alignment);
    rows_ += weight.rows;
  }
  if (!copy) return;
  const int64_t size = layout_bytes();
  const int64_t amaxes = recipe.is_mx ? 0 : groups;
  call.require(copy->is_contiguous() && copy->storage_offset() == 0,
               "the weights' FP8 copy must be a whole tensor");
  const Fp8Data all =
      call.values<uint8_t>(copy, "the weights' FP8 copy", 2 * size + amaxes * int64_t{sizeof(float)});
  layouts_[0] = {all.owner, all.data, size};
  layouts_[1] = {all.owner, all.data + size, size};
  amaxes_ = {all.owner, reinterpret_cast<float*>(all.data + 2 * size), amaxes};
}

Fp8Weights Fp8Weights::of(const Call& call, const std::string& recipe, const std::vector<Tensor>& tensors,
                          const Tensor& copy) {
  call.require(!tensors.empty(), "an FP8 copy needs at least one weight");
  std::vector<Array> weights;
  weights.reserve(tensors.size());
  for (const Tensor& tensor : tensors)
    weights.push_back(call.input(tensor, "a weight", kAnySize, weights.empty() ? kAnySize : weights[0].cols));
  const bool is_grouped = tensors[0].dim() == 3;
  return {call, Fp8Recipe::named(call, recipe, is_grouped), weights, is_grouped ? tensors[0].size(0) : 1,
          copy};
}

void Fp8Weights::fill_copy() {
  if (recipe_.is_mx) return cast_to_mxfp8(layouts_[0].data, layouts_[1].data);
  for (const CastToFp8& speculative : speculative_casts()) call_.launch(speculative);
  correct_scales();
}

std::vector<CastToFp8> Fp8Weights::speculative_casts() {
  fragment_amaxes_ = call_.empty<float>({rows_ * cols_ / kFp8FragmentElements});
  return for_each_weight({.rowwise = layouts_[0].data,
                          .columnwise = columnwise_tiles(),
                          .fragment_amaxes = fragment_amaxes_.data});
}

void Fp8Weights::correct_scales() {
  const auto tile_amaxes = call_.empty<float>({rows_ / kFp8TileRows});
  const auto previous_amaxes = call_.empty<float>({groups_});
  call_.launch(Add{.a = as_matrix(amaxes_, 1), .out = as_matrix(previous_amaxes, 1)});
  call_.launch(RowAmax{as_matrix(fragment_amaxes_, cols_ / kFp8FragmentCols), nullptr, tile_amaxes.data});
  call_.launch(RowAmax{as_matrix(tile_amaxes, tile_amaxes.size / groups_), nullptr, amaxes_.data});
  cast_to_fp8({.rowwise = layouts_[0].data,
               .columnwise = columnwise_tiles(),
               .previous_amaxes = previous_amaxes.data});
  if (recipe_.is_plain_transpose())
    call_.launch(TransposeFp8{layouts_[0].data, nullptr, nullptr, rows_, cols_, layouts_[1].data, {rows_}});
}

const Fp8Data& Fp8Weights::fp8_data(bool is_columnwise) {
  Fp8Data& layout = layouts_[is_columnwise ? 1 : 0];
  if (layout.owner) return layout;
  layout = call_.empty<uint8_t>({layout_bytes()});
  CastToFp8 op;
  (is_columnwise ? op.columnwise : op.rowwise) = layout.data;
  recipe_.is_mx ? cast_to_mxfp8(op.rowwise, op.columnwise) : cast_to_fp8(op);
  return layout;
}

const float* Fp8Weights::amaxes() {
  if (!amaxes_.owner) {
    amaxes_ = call_.empty<float>({groups_});
    compute_amaxes();
  }
  return amaxes_.data;
}

Array Fp8Weights::dequantized(bool is_columnwise, DType dtype) {
  Array values = call_.empty(rows_, cols_, dtype);
  const uint8_t* data = fp8_data(is_columnwise).data;
  if (recipe_.is_mx) {
    call_.launch(CastFromMxfp8{data, is_columnwise, mx_layout(), values});
    return values;
  }
  call_.launch(CastFromFp8{.data = data,
                           .is_columnwise = is_columnwise,
                           .amaxes = amaxes(),
                           .rows_per_amax = rows_ / groups_,
                           .values = values});
  return values;
}

void Fp8Weights::compute_amaxes() {
  const auto row_amaxes = call_.empty<float>({rows_});
  float* next = row_amaxes.data;
  for (const Array& weight : weights_) {
    call_.launch(RowAmax{weight, nullptr, next});
    next += weight.rows;
  }
  call_.launch(RowAmax{as_matrix(row_amaxes, rows_ / groups_), nullptr, amaxes_.data});
}

// Returns `op` once for each weight. A range of whole FP8 tiles has the same byte offsets in both layouts.
std::vector<CastToFp8> Fp8Weights::for_each_weight(CastToFp8 op) {
  op.amaxes = amaxes();
  op.rows_per_amax = rows_ / groups_;
  std::vector<CastToFp8> ops;
  for (const Array& weight : weights_) {
    op.values = weight;
    op.count = weight.rows;
    if (recipe_.is_plain_transpose()) op.transpose = {weight.rows, rows_};
    ops.push_back(op);
    const int64_t size = weight.rows * cols_;
    if (op.rowwise != nullptr) op.rowwise += size;
    if (op.columnwise != nullptr) op.columnwise += recipe_.is_plain_transpose() ? weight.rows : size;
    if (op.fragment_amaxes != nullptr) op.fragment_amaxes += size / kFp8FragmentElements;
  }
  return ops;
}

void Fp8Weights::cast_to_fp8(const CastToFp8& op) {
  for (const CastToFp8& each : for_each_weight(op)) call_.launch(each);
}

void Fp8Weights::cast_to_mxfp8(uint8_t* rowwise, uint8_t* columnwise) const {
  CastToMxfp8 op{.layout = mx_layout(), .rowwise = rowwise, .columnwise = columnwise};
  for (const Array& weight : weights_) {
    const Array values = weight.dtype == DType::f16 ? call_.cast(weight, DType::f32) : weight;
    op.values = values;
    call_.launch(op);
    op.first_row += weight.rows;
  }
}

}  // namespace tigon
