#include "layers/linear/fused_lora.h"

#include <algorithm>

namespace tigon {
namespace {

template <class Op>
void launch([[maybe_unused]] const Call& call, [[maybe_unused]] Op op) {
#ifdef TIGON_WITH_CUDA
  Values<float> workspace;
  if constexpr (requires { op.workspace; }) {
    workspace = call.empty<float>({workspace_size(op, *call.gpu())});
    op.workspace = workspace.data;
  }
  run(op, *call.gpu());
#endif
}

ScaledSum copy(const Matrix& from, const Matrix& to) { return {.first = from, .out = {to}}; }
ScaledSum zeros(const Matrix& to) { return {.count = 0, .out = {to}}; }

bool any_wants(std::span<const Segment> segments, Sink Adapter::*sink) {
  return std::ranges::any_of(segments, [&](const Segment& each) { return (each.adapter.*sink).wanted(); });
}

}  // namespace

bool FusedLora::supports(const Call& call, std::span<const Segment> segments, DType dtype) {
  if (call.gpu() == nullptr || dtype != DType::bf16) return false;
  int64_t adapters = 0;
  int64_t ranks = 0;
  for (const Segment& segment : segments) {
    const Adapter& adapter = segment.adapter;
    if (segment.width % 8 != 0 || adapter.a.cols % 8 != 0 || adapter.rank % 8 != 0) return false;
    adapters += adapter.rank > 0 ? 1 : 0;
    ranks += round_up(adapter.rank, kLoraSlice);
  }
  return adapters > 0 && adapters <= kMaxLoraAdapters && ranks <= kMaxLoraRanks;
}

FusedLora::FusedLora(const Call& call, std::span<const Segment> segments) : call_(call), segments_(segments) {
  // PEFT keeps its factors in fp32 by default, so their casts share a launch.
  std::vector<ScaledSum> casts;
  const auto in_bf16 = [&](const Array& factor) {
    if (factor.dtype == DType::bf16) return factor;
    Array narrow = call.empty(factor.rows, factor.cols, DType::bf16);
    casts.push_back(copy(factor, narrow));
    return narrow;
  };
  for (const Segment& segment : segments) {
    if (segment.adapter.rank == 0) continue;
    parts_.push_back({&segment, in_bf16(segment.adapter.a), in_bf16(segment.adapter.b), ranks_});
    ranks_ += segment.adapter.rank;
  }
  launch(call, ScaledSums{casts});
}

LoraTerm FusedLora::forward_term(const Array& x, bool needs_factor) const {
  LoraTerm term{call_.empty(x.rows, ranks_, DType::bf16), segments_.size() == 1 ? parts_[0].b : Array{}};
  std::vector<ScaledSum> copies;
  if (needs_factor && !term.factor.owner) {
    // The B matrices are laid out block-diagonally.
    term.factor = call_.empty(segments_.back().first_column + segments_.back().width, ranks_, DType::bf16);
    auto part = parts_.begin();
    int64_t first = 0;
    for (const Segment& segment : segments_) {
      const Array rows = term.factor.row_range(segment.first_column, segment.width);
      const int64_t end = first + segment.adapter.rank;
      if (first > 0) copies.push_back(zeros(rows.columns(0, first)));
      if (end > first) copies.push_back(copy((part++)->b, rows.columns(first, end - first)));
      if (end < ranks_) copies.push_back(zeros(rows.columns(end, ranks_ - end)));
      first = end;
    }
  }
  launch(call_, LoraDown{.adapters = adapters(), .x = x, .h = term.activations, .copies = copies});
  return term;
}

LoraTerm FusedLora::backward_term(const Array& grad_y, bool needs_factor) {
  Array factor = parts_.size() == 1 ? parts_[0].a : Array{};
  std::vector<ScaledSum> copies;
  if (needs_factor && !factor.owner) {
    factor = call_.empty(ranks_, parts_[0].a.cols, DType::bf16);
    for (const Part& part : parts_)
      copies.push_back(copy(part.a, factor.row_range(part.first_rank, part.a.rows)));
  }
  read_grad_y(grad_y, /*needs_grad_h=*/true, copies);
  return {grad_activations_, factor};
}

void FusedLora::write_term(const Array& activations, const Array& residual, const Array& y) const {
  std::vector<LoraAdapter> all = adapters();
  std::vector<Array> biases;
  for (size_t i = 0; i < all.size(); ++i)
    all[i].bias = biases.emplace_back(call_.cast(parts_[i].segment->bias, DType::bf16));
  launch(call_, LoraUp{.adapters = all, .h = activations, .residual = residual, .y = y});
}

void FusedLora::input_gradient(const Array& grad_y, LoraDownDgrad op) {
  read_grad_y(grad_y, /*needs_grad_h=*/true);
  const std::vector<LoraAdapter> all = adapters();
  op.adapters = all;
  op.grad_h = grad_activations_;
  launch(call_, op);
}

void FusedLora::parameter_gradients(const Array& grad_y, const Array& x) {
  if (!activations_.owner && any_wants(segments_, &Adapter::b_sink))
    activations_ = forward_term(x, /*needs_factor=*/false).activations;
  const bool wants_grad_a = any_wants(segments_, &Adapter::a_sink);
  read_grad_y(grad_y, wants_grad_a);
  if (wants_grad_a) launch(call_, LoraDownWgrad{.adapters = adapters(), .x = x, .grad_h = grad_activations_});
}

std::vector<LoraAdapter> FusedLora::adapters() const {
  std::vector<LoraAdapter> all;
  all.reserve(parts_.size());
  for (const Part& part : parts_) {
    const Adapter& adapter = part.segment->adapter;
    all.push_back({.a = part.a,
                   .b = part.b,
                   .first_column = part.segment->first_column,
                   .first_rank = part.first_rank,
                   .scale = adapter.scale / (1 - adapter.dropout),
                   .dropout = adapter.dropout,
                   .seed = adapter.seed.data,
                   .grad_a = {adapter.a_sink.gradient, adapter.a_sink.accumulate},
                   .grad_b = {adapter.b_sink.gradient, adapter.b_sink.accumulate}});
  }
  return all;
}

void FusedLora::read_grad_y(const Array& grad_y, bool needs_grad_h, std::span<const ScaledSum> copies) {
  const bool computes_grad_h = needs_grad_h && !grad_activations_.owner;
  const bool computes_grad_b = activations_.owner && !has_grad_b_;
  if (!computes_grad_h && !computes_grad_b) return launch(call_, ScaledSums{copies});
  if (computes_grad_h) grad_activations_ = call_.empty(grad_y.rows, ranks_, DType::bf16);
  has_grad_b_ = has_grad_b_ || computes_grad_b;
  launch(call_, LoraUpBackward{.adapters = adapters(),
                               .grad_y = grad_y,
                               .h = activations_,
                               .grad_h = computes_grad_h ? grad_activations_ : Array{},
                               .computes_grad_b = computes_grad_b,
                               .copies = copies});
}

}  // namespace tigon
