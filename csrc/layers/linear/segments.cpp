#include "layers/linear/segments.h"

#include <climits>

#include "layers/linear/quantized.h"

namespace tigon {

void Segment::take_sinks(Sinks& sinks) {
  weight_sink = sinks.take(weight);
  bias_sink = sinks.take(bias);
  adapter.a_sink = sinks.take(adapter.a);
  adapter.b_sink = sinks.take(adapter.b);
  sinks.take({});  // The dropout seed has a mode too, but no gradient.
}

std::vector<std::pair<int64_t, Sink>> joined_weight_sinks(const std::vector<Segment>& segments) {
  std::vector<std::pair<int64_t, Sink>> joined;
  for (auto segment = segments.begin(); segment != segments.end();) {
    const int64_t first = segment->first_column;
    Sink sink = segment->weight_sink;
    while (++segment != segments.end() && sink.extend(segment->weight_sink)) {
    }
    if (sink.wanted()) joined.emplace_back(first, sink);
  }
  return joined;
}

size_t SegmentList::count(const Call& call) const {
  const size_t segments = numbers.size() / 2;
  call.require(segments > 0 && numbers.size() % 2 == 0 && tensors.size() == segments * kSegmentTensors,
               "each weight needs five tensors (itself, a bias, LoRA's A and B, a seed) and two numbers");
  return segments;
}

bool SegmentList::is_plain(size_t index) const {
  const OptionalTensor* entries = &tensors[index * kSegmentTensors];
  return entries[0] && !is_quantized(*entries[0]) && !entries[1] && !entries[2] && !entries[3];
}

Segment SegmentList::read(const Call& call, size_t index, const char* name, int64_t groups, int64_t width,
                          int64_t in_features, DType dtype) const {
  const OptionalTensor* entries = &tensors[index * kSegmentTensors];
  call.require(entries[0].has_value(), name, " cannot be None");
  Segment segment;
  if (is_quantized(*entries[0]) && !dequantizes) {
    segment = {.weight = packed_view(call, *entries[0], name, dtype), .bits = bits_of(*entries[0])};
    call.require(segment.weight.cols == in_features, name, " is ", segment.weight.cols, " wide, but needs ",
                 in_features, " elements");
  } else {
    const Tensor weight =
        is_quantized(*entries[0]) ? call.result(dequantized(call, *entries[0], name, dtype)) : *entries[0];
    segment.weight =
        call.input(as_matrix(weight), name, width == kAnySize ? kAnySize : groups * width, in_features);
  }
  segment.width = segment.weight.rows / groups;
  segment.bias = call.input(entries[1], "bias", 1, segment.width);
  call.require(entries[2].has_value() == entries[3].has_value(), "LoRA needs both A and B");
  if (!entries[2]) return segment;

  Adapter& adapter = segment.adapter;
  adapter.a = call.input(entries[2], "LoRA's A", kAnySize, segment.weight.cols);
  adapter.rank = adapter.a.rows / groups;
  call.require(adapter.rank > 0 && adapter.a.rows % groups == 0, "LoRA's A has ", adapter.a.rows,
               " rows, but needs as many for each of ", groups, " weights");
  adapter.b = call.input(entries[3], "LoRA's B", segment.width, adapter.a.rows);
  call.require(adapter.a.rows * larger(adapter.a.cols, segment.width) <= INT_MAX, "LoRA's rank, ",
               adapter.rank, ", is too large");
  adapter.scale = static_cast<float>(numbers[2 * index]);
  adapter.dropout = static_cast<float>(numbers[2 * index + 1]);
  call.require(adapter.dropout >= 0 && adapter.dropout < 1, "LoRA's dropout is ", adapter.dropout,
               ", but must be in [0, 1)");
  call.require(adapter.dropout == 0 || entries[4], "LoRA's dropout needs a seed");
  adapter.seed = call.values<int32_t>(entries[4], "the seed", 1);
  return segment;
}

std::vector<Segment> SegmentList::read_concatenated(const Call& call, int64_t in_features,
                                                    DType dtype) const {
  std::vector<Segment> segments;
  for (size_t index = 0, all = count(call); index < all; ++index) {
    const int64_t column = segments.empty() ? 0 : segments.back().first_column + segments.back().width;
    segments.push_back(read(call, index, "weight", 1, kAnySize, in_features, dtype));
    segments.back().first_column = column;
    in_features = segments.back().weight.cols;
  }
  return segments;
}

std::array<Segment, 2> SegmentList::expert_weights(const Call& call, int64_t experts, int64_t width,
                                                   DType dtype) const {
  call.require(count(call) == 2, "the weights must be gate_up and down");
  const Segment down = read(call, 1, "down", experts, width, kAnySize, dtype);
  const Segment gate_up = read(call, 0, "gate_up", experts, 2 * down.weight.cols, width, dtype);
  call.require(!gate_up.bias.owner && !down.bias.owner, "experts take no bias");
  return {gate_up, down};
}

}  // namespace tigon
