#include "layers/linear/fused_lora.h"

#include <algorithm>

namespace tigon {
namespace {

// A queued input stays in memory for longer. One larger than this would gain little from waiting.
constexpr int64_t kMaxQueuedElements = int64_t{1} << 27;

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

void LoraWgradQueue::push(std::vector<LoraAdapter> adapters, const ScaledInput& input, const Array& grad_h) {
  if (entries_.size() == kMaxLoraWgrads || (!entries_.empty() && entries_[0].input.x.rows != input.x.rows))
    flush();
  entries_.push_back({std::move(adapters), input, grad_h});
  if (input.x.rows * input.x.cols > kMaxQueuedElements) flush();
}

void LoraWgradQueue::flush(bool overlaps) {
  if (entries_.empty()) return;
  std::vector<LoraDownWgrad> projections;
  for (const auto& [adapters, input, grad_h] : entries_)
    projections.push_back({adapters, input.x, grad_h, input.weight, input.offset});
  launch(call_, LoraDownWgrads{.projections = projections, .overlaps = overlaps});
  entries_.clear();
}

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

const Array& FusedLora::activations(const Array& x) {
  if (!activations_.owner) activations_ = read_x(x, {});
  return activations_;
}

const Array& FusedLora::grad_activations(const Array& grad_y) {
  read_grad_y(grad_y, /*needs_grad_h=*/true);
  return grad_activations_;
}

LoraTerm FusedLora::forward_term(const Array& x) const {
  if (segments_.size() == 1) return {read_x(x, {}), parts_[0].b};
  // The B matrices are laid out block-diagonally.
  const Array factor =
      call_.empty(segments_.back().first_column + segments_.back().width, ranks_, DType::bf16);
  std::vector<ScaledSum> copies;
  auto part = parts_.begin();
  int64_t first = 0;
  for (const Segment& segment : segments_) {
    const Array rows = factor.row_range(segment.first_column, segment.width);
    const int64_t end = first + segment.adapter.rank;
    if (first > 0) copies.push_back(zeros(rows.columns(0, first)));
    if (end > first) copies.push_back(copy((part++)->b, rows.columns(first, end - first)));
    if (end < ranks_) copies.push_back(zeros(rows.columns(end, ranks_ - end)));
    first = end;
  }
  return {read_x(x, copies), factor};
}

LoraTerm FusedLora::backward_term(const Array& grad_y) {
  if (parts_.size() == 1) return {grad_activations(grad_y), parts_[0].a};
  const Array factor = call_.empty(ranks_, parts_[0].a.cols, DType::bf16);
  std::vector<ScaledSum> copies;
  for (const Part& part : parts_)
    copies.push_back(copy(part.a, factor.row_range(part.first_rank, part.a.rows)));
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
  const std::vector<LoraAdapter> all = adapters();
  op.adapters = all;
  op.grad_h = grad_activations(grad_y);
  launch(call_, op);
}

void FusedLora::parameter_gradients(const Array& grad_y, const ScaledInput& input, LoraWgradQueue& queue) {
  if (any_wants(segments_, &Adapter::b_sink)) activations(input.x);
  const bool wants_grad_a = any_wants(segments_, &Adapter::a_sink);
  const bool is_scaled = input.weight.owner.has_value();
  if (wants_grad_a && is_scaled) grad_activations_times_rstd_ = call_.empty(grad_y.rows, ranks_, DType::bf16);
  read_grad_y(grad_y, wants_grad_a, {}, input.moments);
  if (wants_grad_a)
    queue.push(adapters(), input, is_scaled ? grad_activations_times_rstd_ : grad_activations_);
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

Array FusedLora::read_x(const Array& x, std::span<const ScaledSum> copies) const {
  Array h = call_.empty(x.rows, ranks_, DType::bf16);
  launch(call_, LoraDown{.adapters = adapters(), .x = x, .h = h, .copies = copies});
  return h;
}

void FusedLora::read_grad_y(const Array& grad_y, bool needs_grad_h, std::span<const ScaledSum> copies,
                            const RowMoments* moments) {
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
                               .moments = moments,
                               .grad_h_times_rstd = grad_activations_times_rstd_,
                               .copies = copies});
}

}  // namespace tigon
