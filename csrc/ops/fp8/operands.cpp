#include "ops/fp8/operands.h"

#include <climits>
#include <utility>

#include "kernels/add/add.h"
#include "kernels/gather/gather.h"

namespace tigon {
namespace {

Matrix as_matrix(const Values<float>& values, int64_t cols) {
  return {values.data, DType::f32, values.size / cols, cols, cols};
}

void fp8_weights(const std::vector<Tensor>& tensors, const Tensor& copy) {
  const Call call("fp8_weights", copy);
  Fp8Weights weights = Fp8Weights::of(call, tensors, copy);
  for (const ToFp8& guess : weights.guesses()) call.launch(guess);
  weights.mend();
}

}  // namespace

Fp8Operand Fp8Operand::of(const Array& values, const Groups& groups) {
  return {.values = values, .live = live_rows(groups)};
}

Fp8Operand Fp8Operand::routed(const Call& call, const Routing& routing, const Array& tokens, bool by_index,
                              bool in_rows) {
  const GatheredRows picked = routing.in_slots(tokens, by_index);
  Fp8Operand operand = of(picked.source, by_index ? Groups{} : routing.groups());
  operand.encode(call, in_rows, false);
  if (!by_index) return operand;
  const auto peaks = in_rows ? call.empty<float>({picked.count}) : Values<float>{};
  if (in_rows) {
    call.launch(
        GatherRows{.source = as_matrix(operand.peaks, 1), .index = picked.index, .out = as_matrix(peaks, 1)});
  }
  return {tokens, picked.index, picked.count, live_rows(routing.groups()), peaks, operand.rows};
}

Fp8Operand Fp8Operand::kept(const Call& call, const Tensor& slabs, const Tensor& peaks, int64_t count,
                            int64_t cols) {
  Fp8Operand operand{.values = {{.rows = count, .cols = cols}}};
  if (slabs.dim() != 3) return operand;
  operand.slabs = call.values<uint8_t>(slabs, "the kept input", round_up(count, kSlabRows) * cols);
  operand.peaks = call.values<float>(peaks, "the kept input's peaks", count);
  return operand;
}

void Fp8Operand::keep(const Call& call, std::vector<Tensor>& results) const {
  results.push_back(call.result(slabs));
  results.push_back(call.result(slabs.owner ? peaks : Values<float>{}));
}

void Fp8Operand::encode(const Call& call, bool in_rows, bool in_slabs, const Fp8Operand* input) {
  const bool needs_peaks = !peaks.owner;
  const bool folds = in_slabs && !slabs.owner && input != nullptr;
  ToFp8 op = make_room(call, in_rows, in_slabs);
  if (op.rows == nullptr && op.slabs == nullptr && !folds) return;
  if (needs_peaks && !folds && op.rows != nullptr && op.slabs != nullptr)
    return call.launch(ToBothLayouts{values, live, peaks.data, op.rows, op.slabs});
  // Folded slabs take a second pass over the values anyway, which then writes the rows too.
  if (needs_peaks)
    call.launch(RowPeaks{values, live, peaks.data, folds ? nullptr : std::exchange(op.rows, nullptr)});
  if (folds) fold(call, op, *input, peaks.data);
  if (folds || op.rows != nullptr || !rows.owner) return call.launch(op);
  if (op.slabs != nullptr) call.launch(RowsToSlabs{rows.data, index, live, count, values.cols, op.slabs});
}

ToFp8 Fp8Operand::make_room(const Call& call, bool in_rows, bool in_slabs) {
  call.require(count <= INT_MAX / 2, count, " rows are too many for one micro-batch");
  call.require(index == nullptr || rows.owner || !(in_rows || in_slabs),
               "tokens must be encoded in rows before they are picked");
  if ((in_rows || in_slabs) && !peaks.owner) peaks = call.empty<float>({count});
  ToFp8 op{.values = values, .index = index, .count = count, .live = live, .peaks = peaks.data};
  if (in_slabs && !slabs.owner) {
    slabs = call.empty<uint8_t>({ceil_div(count, kSlabRows), values.cols, kSlabRows});
    op.slabs = slabs.data;
  }
  if (in_rows && !rows.owner) {
    rows = call.empty<uint8_t>({count, values.cols});
    op.rows = rows.data;
  }
  return op;
}

void Fp8Operand::fold(const Call& call, ToFp8& op, const Fp8Operand& input, const float* sizes,
                      const float* factors) {
  call.require(input.slabs.owner.has_value(), "a weight's gradient needs the input, which was not kept");
  folded_peak = call.empty<float>({1});
  call.launch(FoldedPeak{sizes, factors, input.peaks.data, count, folded_peak.data});
  op.input_peaks = input.peaks.data;
  op.folded_peak = folded_peak.data;
}

Fp8Weights::Fp8Weights(const Call& call, std::vector<Array> weights, int64_t groups,
                       const OptionalTensor& copy)
    : call_(call), weights_(std::move(weights)), groups_(groups), cols_(weights_.front().cols) {
  call.require(groups == 1 || (groups > 1 && weights_.size() == 1), "a bank of experts must come alone");
  for (const Array& weight : weights_) {
    call.require(weight.rows > 0 && weight.rows % (groups * kSlabRows) == 0 && cols_ % kSlabRows == 0,
                 "a weight is ", weight.rows / groups, " x ", cols_, ", but FP8 needs multiples of ",
                 kSlabRows);
    rows_ += weight.rows;
  }
  if (!copy) return;
  const int64_t size = rows_ * cols_;
  call.require(copy->is_contiguous() && copy->storage_offset() == 0,
               "the weights' copy must be a whole tensor");
  const Codes all =
      call.values<uint8_t>(copy, "the weights' copy", 2 * size + groups * int64_t{sizeof(float)});
  layouts_[0] = {all.owner, all.data, size};
  layouts_[1] = {all.owner, all.data + size, size};
  peaks_ = {all.owner, reinterpret_cast<float*>(all.data + 2 * size), groups};
}

Fp8Weights Fp8Weights::of(const Call& call, const std::vector<Tensor>& tensors, const Tensor& copy) {
  call.require(!tensors.empty(), "a copy needs a weight");
  std::vector<Array> weights;
  weights.reserve(tensors.size());
  for (const Tensor& tensor : tensors)
    weights.push_back(call.input(tensor, "a weight", kAnySize, weights.empty() ? kAnySize : weights[0].cols));
  return {call, weights, tensors[0].dim() == 3 ? tensors[0].size(0) : 1, copy};
}

std::vector<ToFp8> Fp8Weights::guesses() {
  of_patches_ = call_.empty<float>({rows_ * cols_ / kPatchElements});
  return for_each_weight(
      {.rows = layouts_[0].data, .slabs = layouts_[1].data, .patch_peaks = of_patches_.data});
}

void Fp8Weights::mend() {
  const auto of_slabs = call_.empty<float>({rows_ / kSlabRows});
  const auto guessed = call_.empty<float>({groups_});
  call_.launch(Add{.a = as_matrix(peaks_, 1), .out = as_matrix(guessed, 1)});
  call_.launch(RowPeaks{as_matrix(of_patches_, cols_ / kPatchCols), nullptr, of_slabs.data});
  call_.launch(RowPeaks{as_matrix(of_slabs, of_slabs.size / groups_), nullptr, peaks_.data});
  encode({.rows = layouts_[0].data, .slabs = layouts_[1].data, .guessed = guessed.data});
}

const uint8_t* Fp8Weights::codes(bool in_slabs) {
  Codes& layout = layouts_[in_slabs ? 1 : 0];
  if (!layout.owner) {
    layout = call_.empty<uint8_t>({rows_ * cols_});
    encode(in_slabs ? ToFp8{.slabs = layout.data} : ToFp8{.rows = layout.data});
  }
  return layout.data;
}

const float* Fp8Weights::peaks() {
  if (!peaks_.owner) {
    peaks_ = call_.empty<float>({groups_});
    find_peaks();
  }
  return peaks_.data;
}

Array Fp8Weights::expanded(bool in_slabs, DType dtype) {
  Array values = call_.empty(rows_, cols_, dtype);
  call_.launch(FromFp8{.codes = codes(in_slabs),
                       .in_slabs = in_slabs,
                       .peaks = peaks(),
                       .rows_per_peak = rows_ / groups_,
                       .values = values});
  return values;
}

void Fp8Weights::find_peaks() {
  const auto of_rows = call_.empty<float>({rows_});
  float* next = of_rows.data;
  for (const Array& weight : weights_) {
    call_.launch(RowPeaks{weight, nullptr, next});
    next += weight.rows;
  }
  call_.launch(RowPeaks{as_matrix(of_rows, rows_ / groups_), nullptr, peaks_.data});
}

// A run of whole slabs takes the same bytes in both layouts.
std::vector<ToFp8> Fp8Weights::for_each_weight(ToFp8 op) {
  op.peaks = peaks();
  op.rows_per_peak = rows_ / groups_;
  std::vector<ToFp8> ops;
  for (const Array& weight : weights_) {
    op.values = weight;
    op.count = weight.rows;
    ops.push_back(op);
    const int64_t size = weight.rows * cols_;
    if (op.rows != nullptr) op.rows += size;
    if (op.slabs != nullptr) op.slabs += size;
    if (op.patch_peaks != nullptr) op.patch_peaks += size / kPatchElements;
  }
  return ops;
}

void Fp8Weights::encode(const ToFp8& op) {
  for (const ToFp8& each : for_each_weight(op)) call_.launch(each);
}

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<fp8_weights>(library, "fp8_weights(Tensor[] weights, Tensor(a!) copy) -> ()");
}

}  // namespace tigon
