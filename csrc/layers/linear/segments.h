// The flat form in which operators take weights, with five tensors and two numbers for each segment:
//   tensors: weight, bias, LoRA's A, LoRA's B, LoRA's dropout seed; all but the first may be None
//   numbers: LoRA's scale and its dropout rate
// With G groups, a weight is [G, N, K], and as PEFT stores them, A is [G, rank, K] and B is [N, rank, G].
#pragma once

#include <array>
#include <span>

#include "layers/sinks.h"

namespace tigon {

constexpr size_t kSegmentTensors = 5;

struct Adapter {
  Array a;
  Array b;
  int64_t rank = 0;  // 0 if the segment has no adapter
  float scale = 0.0F;
  float dropout = 0.0F;
  Values<int32_t> seed;
  Sink a_sink;
  Sink b_sink;
};

// The parameters of one range of a GEMM's output columns, such as q within a fused q, k and v projection.
struct Segment {
  int64_t first_column = 0;
  int64_t width = 0;
  Array weight;
  int64_t bits = 16;  // Fewer bits mean that `weight` has a quantised matrix's shape, and its packed data.
  Array bias;
  Adapter adapter;
  Sink weight_sink;
  Sink bias_sink;

  Array part_of(const Array& y) const { return y.columns(first_column, width); }
  void take_sinks(Sinks& sinks);
  // Returns whether any wanted gradient needs the GEMM's input.
  bool needs_input() const {
    return weight_sink.wanted() || adapter.a_sink.wanted() || adapter.b_sink.wanted();
  }
};

// Returns the wanted weight sinks, each with its first column. Contiguous sinks are joined, because one wgrad
// GEMM fills the GPU better than several narrow ones.
std::vector<std::pair<int64_t, Sink>> joined_weight_sinks(const std::vector<Segment>& segments);

struct SegmentList {
  std::span<const OptionalTensor> tensors;
  std::span<const double> numbers;
  bool dequantizes = true;

  size_t count(const Call& call) const;
  // Reads one segment. With `dequantizes`, a quantised weight is expanded to `dtype`, into memory that the
  // segment owns.
  Segment read(const Call& call, size_t index, const char* name, int64_t groups, int64_t width,
               int64_t in_features, DType dtype) const;
  // Reads all segments as one projection, whose inputs are `in_features` wide, or as wide as the first
  // weight.
  std::vector<Segment> read_concatenated(const Call& call, int64_t in_features, DType dtype) const;
  // Reads the two expert weights: gate_up [E * 2F, D] and down [E * D, F].
  std::array<Segment, 2> expert_weights(const Call& call, int64_t experts, int64_t width, DType dtype) const;
  // Returns whether a segment is an unquantised weight with no bias and no adapter.
  bool is_plain(size_t index) const;
};

}  // namespace tigon
