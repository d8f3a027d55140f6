#pragma once

#include "core/access.h"
#include "kernels/rearrange/rearrange.h"

namespace tigon {

struct CopyElement {
  static constexpr int kCopiesPerLaunch = 6;
  StridedCopy copies[kCopiesPerLaunch];
  uint32_t groups;

  TIGON_INLINE void operator()(int64_t which, int64_t index) const {
    const StridedCopy copy = copies[which];
    const auto cols = static_cast<uint32_t>(copy.from.first.cols);
    const auto position = static_cast<uint32_t>(index);
    const uint32_t row = position / (cols * groups);
    if (row >= copy.from.first.rows) return;
    // Neighbouring threads write neighbouring elements.
    const bool groups_first = copy.to.col_stride != 1;
    const uint32_t group = groups_first ? position % groups : position / cols % groups;
    const uint32_t col = groups_first ? position / groups % cols : position % cols;
    const int64_t from = group * copy.from.group_stride + col * copy.from.col_stride;
    const int64_t to = group * copy.to.group_stride + col * copy.to.col_stride;
    const float before = copy.accumulate ? element(copy.to.first, row, to) : 0.0F;
    set_element(copy.to.first, row, to, before + copy.factor * element(copy.from.first, row, from));
  }
};

template <class Backend>
void run_loops(const Rearrange& op, const Backend& backend) {
  for (int64_t first = 0; first < std::ssize(op.copies); first += CopyElement::kCopiesPerLaunch) {
    CopyElement body{.groups = static_cast<uint32_t>(op.groups)};
    const auto count = smaller<int64_t>(CopyElement::kCopiesPerLaunch, std::ssize(op.copies) - first);
    int64_t largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      body.copies[i] = op.copies[first + i];
      largest = larger(largest, body.copies[i].from.first.rows * body.copies[i].from.first.cols * op.groups);
    }
    for_each_pack<1>(backend, count, largest, body);
  }
}

}  // namespace tigon
