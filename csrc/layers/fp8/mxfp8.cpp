#include "layers/fp8/mxfp8.h"

#include <climits>

#include "kernels/add/add.h"

namespace tigon {
namespace {

// torch takes swizzled scales as any contiguous matrix of the right size.
Tensor view_scales(const Fp8Data& buffer, int64_t offset, int64_t rows, int64_t cols) {
  return view_bytes(buffer, offset, kE8m0, {rows, cols}, {cols, 1});
}

// Views columns [first, end) of an operand as the left or the right side of the wgrad GEMM. `first` is a
// multiple of 128.
ScaledOperand view_columnwise(const Fp8Data& buffer, const MxLayout& layout, int64_t first, int64_t end,
                              bool is_left) {
  const int64_t k = layout.padded_rows;
  const int64_t blocks = layout.row_tiles * kMxTileBlocks;
  const int64_t offset = layout.scale_bytes + first * k;
  return {is_left ? view_bytes(buffer, offset, kE4m3, {end - first, k}, {k, 1})
                  : view_bytes(buffer, offset, kE4m3, {k, end - first}, {1, k}),
          view_scales(buffer, first * blocks, round_up(end - first, kMxTile), blocks)};
}

}  // namespace

MxRows::MxRows(const Call& call, const Groups& groups, int64_t count)
    : call_(call), groups_(groups), count_(count) {
  call.require(count <= INT_MAX / 2, count, " rows are too many for one micro-batch");
  if (!is_ragged()) return;
  tiles_ = call.empty<uint8_t>({max_ragged_tiles(count, groups.count), sizeof(MxRowTile)});
  ends_ = call.empty<int32_t>({groups.count});
  padded_ends_ = call.empty<int32_t>({groups.count});
  call.launch(TileGroups{groups.offsets, groups.count, count, reinterpret_cast<MxRowTile*>(tiles_.data),
                         ends_.data, padded_ends_.data});
}

MxLayout MxRows::layout(int64_t cols) const {
  return {count_, cols, groups_.count, reinterpret_cast<const MxRowTile*>(tiles_.data)};
}

void MxRows::cast(Fp8Operand& operand, bool needs_rowwise, bool needs_columnwise) const {
  CastToMxfp8 op{.values = operand.values, .index = operand.index, .layout = layout(operand.values.cols)};
  const auto allocate = [&](Fp8Data& buffer, bool is_columnwise) {
    buffer = call_.empty<uint8_t>({op.layout.bytes(is_columnwise) / kMxBlock, kMxBlock});
    return buffer.data;
  };
  if (needs_rowwise && !operand.rowwise.owner) op.rowwise = allocate(operand.rowwise, false);
  if (needs_columnwise && !operand.columnwise.owner) op.columnwise = allocate(operand.columnwise, true);
  if (op.rowwise != nullptr || op.columnwise != nullptr) call_.launch(op);
}

Array MxRows::dequantized(const Fp8Data& buffer, bool is_columnwise, int64_t cols) const {
  Array values = call_.empty(count_, cols, emulation_dtype(call_));
  call_.launch(CastFromMxfp8{buffer.data, is_columnwise, layout(cols), values});
  return values;
}

Array MxRows::scaled_gemm(const Fp8Operand& a, Fp8Weights& weights, bool is_dgrad) const {
  const MxLayout a_layout = layout(a.values.cols);
  const MxLayout b_layout = weights.mx_layout();
  const Fp8Data& b = weights.fp8_data(is_dgrad);
  const int64_t k = a_layout.cols;
  const int64_t n = is_dgrad ? b_layout.cols : b_layout.group_rows;
  const int64_t blocks = a_layout.col_tiles * kMxTileBlocks;
  const ScaledOperand left{view_bytes(a.rowwise, a_layout.scale_bytes, kE4m3, {count_, k}, {k, 1}),
                           view_scales(a.rowwise, 0, a_layout.row_tiles * kMxTile, blocks)};
  if (is_ragged()) {
    const ScaledOperand right{
        view_bytes(b, b_layout.scale_bytes, kE4m3, {groups_.count, k, n}, {n * k, 1, k}),
        view_scales(b, 0, groups_.count, round_up(n, kMxTile) * blocks)};
    return scaled_grouped_mm(call_, left, right, ends_.tensor());
  }
  const ScaledOperand right{view_bytes(b, b_layout.scale_bytes, kE4m3, {k, n}, {1, k}),
                            view_scales(b, 0, round_up(n, kMxTile), blocks)};
  Array out = call_.empty(count_, n, DType::bf16);
  scaled_mm(left, right, /*fast_accumulation=*/false, out);
  return out;
}

void MxRows::wgrad(Kernels kernels, const Fp8Operand& grad_y, const Fp8Operand& x, int64_t first_col,
                   const Sink& sink) const {
  const Array& out = sink.gradient;
  const int64_t gradient_cols = grad_y.values.cols;
  const int64_t height = out.rows / groups_.count;
  if (kernels == Kernels::emulated) {
    const Array gradient = dequantized(grad_y.columnwise, true, gradient_cols);
    return grouped_wgrad(call_, groups_, {gradient.columns(first_col, height)},
                         {dequantized(x.columnwise, true, out.cols)}, sink);
  }
  // Scales can be addressed only by whole tiles, so the GEMM may start at an earlier column.
  const ScaledOperand left = view_columnwise(grad_y.columnwise, layout(gradient_cols),
                                             first_col / kMxTile * kMxTile, first_col + height, true);
  const ScaledOperand right = view_columnwise(x.columnwise, layout(out.cols), 0, out.cols, false);
  if (!is_ragged()) return scaled_wgrad(call_, left, right, sink);
  call_.launch(Add{.a = scaled_grouped_mm(call_, left, right, padded_ends_.tensor()),
                   .b = sink.accumulate ? out : Array{},
                   .out = out});
}

}  // namespace tigon
