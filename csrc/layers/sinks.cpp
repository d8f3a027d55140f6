#include "layers/sinks.h"

#include "kernels/column_sum/column_sum.h"

namespace tigon {

bool Sink::extend(const Sink& next) {
  const Array& next_gradient = next.gradient;
  if (!gradient.owner || !next_gradient.owner || accumulate != next.accumulate ||
      gradient.dtype != next_gradient.dtype || gradient.stride != next_gradient.stride)
    return false;
  const int64_t elements = gradient.rows * gradient.stride;
  const bool follows = next_gradient.data == gradient.block(gradient.rows, 0, 0, 0).data &&
                       next_gradient.owner->storage_offset() == gradient.owner->storage_offset() + elements;
  if (follows) gradient.rows += next_gradient.rows;
  return follows;
}

Sink Sinks::take(const Matrix& parameter) {
  call_.require(next_mode_ < modes_.size(), "modes has ", modes_.size(),
                " entries, but needs one for each parameter");
  const int64_t mode = modes_[next_mode_++];
  call_.require(mode >= 0 && mode <= 2, "a mode is ", mode,
                ", but must be 0 (skip), 1 (write) or 2 (accumulate)");
  if (mode == 0) return {};
  call_.require(next_tensor_ < tensors_.size(), "sinks has ", tensors_.size(),
                " tensors, fewer than modes asks for");
  return {call_.output(as_matrix(tensors_[next_tensor_++]), "a sink", parameter.rows, parameter.cols),
          mode == 2};
}

Sinks Sinks::after(size_t count) const {
  Sinks rest = *this;
  const size_t end = smaller(next_mode_ + count, modes_.size());
  while (rest.next_mode_ < end) rest.next_tensor_ += modes_[rest.next_mode_++] != 0 ? 1 : 0;
  return rest;
}

void sum_rows(const Call& call, const Array& x, const Sink& sink) {
  constexpr int64_t kSliceRows = 1024;
  if (!sink.wanted()) return;
  if (x.rows <= 2 * kSliceRows) {
    return call.launch(ColumnSum{.x = x, .out = sink.gradient, .accumulate = sink.accumulate});
  }
  const Array partial_sums =
      call.empty(smaller(ceil_div(x.rows, kSliceRows), kSliceRows), x.cols, DType::f32);
  call.launch(ColumnSum{.x = x, .out = partial_sums});
  call.launch(ColumnSum{.x = partial_sums, .out = sink.gradient, .accumulate = sink.accumulate});
}

void sum_rows(const Call& call, const Array& x, const Sink& left, const Sink& right) {
  const int64_t width = x.cols / 2;
  if (!left.wanted() || !right.wanted()) {
    sum_rows(call, x.columns(0, width), left);
    return sum_rows(call, x.columns(width, width), right);
  }
  call.launch(ColumnSumPair{{{x.columns(0, width), left.gradient, left.accumulate},
                             {x.columns(width, width), right.gradient, right.accumulate}}});
}

}  // namespace tigon
