// Weights as operators take them: five tensors and two numbers for each segment.
//   tensors: weight, bias, LoRA's A, LoRA's B, the seed of its dropout; all but the first may be None
//   numbers: LoRA's scale and its dropout rate
// With G groups, a weight is [G, N, K], and as PEFT stores them, A is [G, rank, K] and B is [N, rank, G].
#pragma once

#include <array>

#include "ops/sinks.h"

namespace tigon {

constexpr size_t kSegmentTensors = 5;

struct Adapter {
  Array a;
  Array b;
  int64_t rank = 0;  // 0 where there is none
  float scale = 0.0F;
  float dropout = 0.0F;
  Values<int32_t> seed;
  Sink a_sink;
  Sink b_sink;
};

// Some of a product's output columns.
struct Segment {
  int64_t first_column = 0;
  int64_t width = 0;
  Array weight;
  Array bias;
  Adapter adapter;
  Sink weight_sink;
  Sink bias_sink;

  Array part_of(const Array& y) const { return y.columns(first_column, width); }
  void take_sinks(Sinks& sinks);
  // Whether a gradient that needs the product's input is wanted.
  bool needs_input() const {
    return weight_sink.wanted() || adapter.a_sink.wanted() || adapter.b_sink.wanted();
  }
};

// The wanted sinks with their first columns, joined where they are adjacent: one product fills the GPU better
// than several narrow ones.
std::vector<std::pair<int64_t, Sink>> joined_weight_sinks(const std::vector<Segment>& segments);

struct SegmentList {
  const std::vector<OptionalTensor>& tensors;
  const std::vector<double>& numbers;
  size_t first = 0;  // the tensors before this belong to something else

  size_t count(const Call& call) const;
  // A quantised weight is expanded to `dtype`, for as long as the segment lasts.
  Segment read(const Call& call, size_t index, const char* name, int64_t groups, int64_t width, int64_t depth,
               DType dtype) const;
  // All of them, as one projection of inputs `depth` wide.
  std::vector<Segment> side_by_side(const Call& call, int64_t depth, DType dtype) const;
  // The two banks of experts: gate_up [E * 2F, D] and down [E * D, F].
  std::array<Segment, 2> expert_weights(const Call& call, int64_t experts, int64_t width, DType dtype) const;
  // Whether it is a weight alone, and not quantised.
  bool is_plain(size_t index) const;
};

}  // namespace tigon
