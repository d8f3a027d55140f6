#include "layers/linear/lora.h"

#include <algorithm>

#include "kernels/add/add.h"
#include "kernels/dropout/dropout.h"

namespace tigon {
namespace {

BatchedMatrix stored_a(const Array& a, int64_t rank) {
  return {a.block(0, 0, rank, a.cols), rank * a.stride};
}
BatchedMatrix stored_b(const Array& b, int64_t rank) {
  return {b.block(0, 0, b.rows, rank), 1, b.cols / rank};
}

}  // namespace

Lora::Lora(const Call& call, std::span<const Segment> segments, const Groups& groups, DType dtype)
    : call_(call), groups_(groups) {
  for (const Segment& segment : segments) {
    width_ += segment.width;
    if (segment.adapter.rank == 0) continue;
    parts_.push_back({&segment, ranks_, round_up(segment.adapter.rank, 8)});
    ranks_ += parts_.back().ranks;
    has_dropout_ = has_dropout_ || segment.adapter.dropout > 0;
  }
  if (parts_.empty()) return;
  if (groups.offsets == nullptr && FusedLora::supports(call, segments, dtype)) {
    fused_.emplace(call, segments);
    return;
  }

  const Array& first_a = parts_[0].adapter().a;
  a_ = is_unpacked() ? call.cast(first_a, dtype) : call.empty(groups.count * ranks_, first_a.cols, dtype);
  b_ = call.empty(groups.count * width_, ranks_, dtype);
  if (std::ranges::any_of(parts_, [](const Part& part) { return part.ranks != part.adapter().rank; }))
    fill_zero(a_.tensor());
  if (!is_unpacked() || segments.size() > 1) fill_zero(b_.tensor());
  std::vector<StridedCopy> copies;
  for (const Part& part : parts_) {
    const Adapter& adapter = part.adapter();
    if (!is_unpacked()) copies.push_back({stored_a(adapter.a, adapter.rank), packed_a(part, a_)});
    copies.push_back({stored_b(adapter.b, adapter.rank), packed_b(part, b_), adapter.scale});
  }
  call.launch(Rearrange{copies, groups.count});
}

LoraTerm Lora::forward_term(const GatheredRows& x) const {
  if (parts_.empty()) return {};
  if (fused_) return fused_->forward_term(x.source);
  const Array activations = call_.empty(x.count, ranks_, a_.dtype);
  if (!has_dropout_) grouped_gemm(call_, groups_, x, a_, /*transposed=*/true, {}, activations);
  for (const Part& part : has_dropout_ ? parts_ : std::span<const Part>{}) {
    grouped_gemm(call_, groups_, {apply_dropout(part, x.source)}, rows_of(part, a_), /*transposed=*/true, {},
                 activations.columns(part.first_rank, part.ranks));
  }
  return {activations, b_};
}

void Lora::restore(const OptionalTensor& activations, int64_t rows) {
  if (parts_.empty()) return;
  const Array saved = call_.input(activations, "low_rank", rows, ranks_);
  if (fused_) return fused_->restore(call_.cast(saved, DType::bf16));
  low_rank_ = call_.cast(saved, a_.dtype);
}

LoraTerm Lora::backward_term(const GatheredRows& grad_y) {
  if (parts_.empty() || has_dropout_) return {};
  if (fused_) return fused_->backward_term(grad_y.source);
  return {low_rank_gradient(grad_y), a_};
}

void Lora::add_dropout_dgrad(const GatheredRows& grad_y, const Array& grad_x) {
  if (!has_dropout_) return;
  if (fused_) return fused_->input_gradient(grad_y.source, {.addend = grad_x, .grad_x = grad_x});
  const Array contribution = call_.empty(grad_x.rows, grad_x.cols, grad_x.dtype);
  for (const Part& part : parts_) {
    grouped_gemm(call_, groups_, {low_rank_gradient(grad_y).columns(part.first_rank, part.ranks)},
                 rows_of(part, a_), /*transposed=*/false, {}, contribution);
    const Adapter& adapter = part.adapter();
    if (adapter.dropout > 0) {
      call_.launch(Dropout{contribution, grad_x, grad_x, adapter.seed.data, adapter.dropout});
    } else {
      call_.launch(Add{.a = contribution, .b = grad_x, .out = grad_x});
    }
  }
}

void Lora::parameter_gradients(const GatheredRows& grad_y, const GatheredRows& x) {
  if (fused_) {
    LoraWgradQueue queue(call_);
    fused_->parameter_gradients(grad_y.source, {x.source}, queue);
    return queue.flush();
  }
  const auto any_wants = [&](Sink Adapter::*sink) {
    return std::ranges::any_of(parts_, [&](const Part& part) { return (part.adapter().*sink).wanted(); });
  };
  Array grad_a;
  if (any_wants(&Adapter::a_sink)) {
    if (!is_unpacked()) grad_a = call_.empty(a_.rows, a_.cols, DType::f32);
    const Sink stacked_sink = is_unpacked() ? parts_[0].adapter().a_sink : Sink{grad_a};
    if (!has_dropout_) grouped_wgrad(call_, groups_, {low_rank_gradient(grad_y)}, x, stacked_sink);
    for (const Part& part : has_dropout_ ? parts_ : std::span<const Part>{}) {
      grouped_wgrad(call_, groups_, {low_rank_gradient(grad_y).columns(part.first_rank, part.ranks)},
                    {apply_dropout(part, x.source)},
                    {rows_of(part, stacked_sink.gradient), stacked_sink.accumulate});
    }
  }
  Array grad_b;
  if (any_wants(&Adapter::b_sink)) {
    grad_b = call_.empty(b_.rows, b_.cols, DType::f32);
    if (!low_rank_.owner) low_rank_ = forward_term(x).activations;
    grouped_wgrad(call_, groups_, grad_y, {low_rank_}, {grad_b});
  }

  std::vector<StridedCopy> copies;
  for (const Part& part : parts_) {
    const Adapter& adapter = part.adapter();
    if (const Sink& sink = adapter.a_sink; sink.wanted() && grad_a.owner)
      copies.push_back({packed_a(part, grad_a), stored_a(sink.gradient, adapter.rank), 1, sink.accumulate});
    if (const Sink& sink = adapter.b_sink; sink.wanted()) {
      copies.push_back(
          {packed_b(part, grad_b), stored_b(sink.gradient, adapter.rank), adapter.scale, sink.accumulate});
    }
  }
  call_.launch(Rearrange{copies, groups_.count});
}

BatchedMatrix Lora::packed_a(const Part& part, const Array& packed) const {
  return {packed.block(part.first_rank, 0, part.adapter().rank, packed.cols), ranks_ * packed.stride};
}

BatchedMatrix Lora::packed_b(const Part& part, const Array& packed) const {
  return {packed.block(part.segment->first_column, part.first_rank, part.segment->width, part.adapter().rank),
          width_ * packed.stride};
}

// A grouped GEMM has only one segment, so a part's rows of A are always contiguous.
Array Lora::rows_of(const Part& part, const Array& packed) const {
  return packed.row_range(part.first_rank, groups_.count * part.ranks);
}

Array Lora::apply_dropout(const Part& part, const Array& x) const {
  const Adapter& adapter = part.adapter();
  if (adapter.dropout == 0) return x;
  Array out = call_.empty(x.rows, x.cols, x.dtype);
  call_.launch(Dropout{x, {}, out, adapter.seed.data, adapter.dropout});
  return out;
}

const Array& Lora::low_rank_gradient(const GatheredRows& grad_y) {
  if (!grad_low_rank_.owner) {
    grad_low_rank_ = call_.empty(grad_y.count, ranks_, b_.dtype);
    grouped_gemm(call_, groups_, grad_y, b_, /*transposed=*/false, {}, grad_low_rank_);
  }
  return grad_low_rank_;
}

}  // namespace tigon
