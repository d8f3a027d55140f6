#include "layers/block.h"

#include <algorithm>

namespace tigon {

Parameters::Parameters(const Call& call, std::span<const OptionalTensor> tensors,
                       std::span<const int64_t> trains, std::span<const double> lora,
                       std::span<const OptionalTensor> fp8_copies)
    : call_(call), tensors_(tensors), trains_(trains), lora_(lora), fp8_copies_(fp8_copies) {
  call.require(trains.size() == tensors.size(), "it needs to know of each parameter whether it trains");
}

std::span<const OptionalTensor> Parameters::advance(size_t count) {
  call_.require(count <= tensors_.size() - position_, "its blocks need more than ", tensors_.size(),
                " parameters");
  position_ += count;
  return tensors_.subspan(position_ - count, count);
}

std::vector<OptionalTensor> Parameters::take(size_t count) {
  const auto taken = advance(count);
  return {taken.begin(), taken.end()};
}

LinearParameters Parameters::take(const LinearSpec& spec) {
  const size_t segments = spec.segments;
  call_.require(segments <= lora_.size() / 2, "each weight needs two numbers in lora");
  const size_t first = position_;
  LinearParameters linear{{advance(segments * kSegmentTensors), lora_.first(2 * segments)}, spec.recipe};
  lora_ = lora_.subspan(2 * segments);
  for (size_t weight = first; weight < position_; weight += kSegmentTensors) {
    linear.trains_weights |= trains_[weight] != 0;
    linear.trains_adapters |= trains_[weight + 2] != 0 || trains_[weight + 3] != 0;
  }
  if (spec.recipe.empty()) return linear;
  call_.require(!fp8_copies_.empty(), "it takes an FP8 copy or None for each FP8 projection");
  linear.fp8_copy = fp8_copies_.front();
  fp8_copies_ = fp8_copies_.subspan(1);
  return linear;
}

bool Parameters::trains_since(size_t position) const {
  return std::ranges::any_of(trains_.subspan(position, position_ - position), std::identity{});
}

void Parameters::require_all_taken() const {
  call_.require(position_ == tensors_.size(), "its blocks take ", position_, " parameters, not ",
                tensors_.size());
}

TraceRange::TraceRange(const char* name) {
  TORCH_ERROR_CODE_CHECK(aoti_record_function_start(name, nullptr, nullptr, 0, &handle_));
}

TraceRange::~TraceRange() { aoti_record_function_end(handle_); }

}  // namespace tigon
