#pragma once

#include <algorithm>

#include "core/access.h"
#include "kernels/rearrange/rearrange.h"

namespace tigon {

constexpr int kCopiesPerLaunch = 6;

template <class A>
struct CopyPack {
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
    Floats<A::width> sum{};
    if (copy.accumulate) sum = A::load(copy.to.first, row, to);
    const auto values = A::load(copy.from.first, row, from);
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) sum[i] += copy.factor * values[i];
    A::store(copy.to.first, row, to, sum);
  }
};

template <class A, class Backend>
void copy_packs(std::span<const StridedCopy> copies, int64_t groups, const Backend& backend) {
  CopyPack<A> body{.groups = static_cast<uint32_t>(groups)};
  std::ranges::copy(copies, body.copies);
  int64_t largest = 0;
  for (const StridedCopy& copy : copies)
    largest = larger(largest, copy.from.first.rows * copy.from.first.cols * groups);
  for_each_pack<A::width>(backend, std::ssize(copies), largest, body);
}

template <class Backend>
void run_loops(const Rearrange& op, const Backend& backend) {
  const auto has_packs = [&](const BatchedMatrix& batch) {
    return batch.col_stride == 1 && all_aligned({batch.first}, AlignedAccess::width) &&
           (op.groups == 1 || batch.group_stride % AlignedAccess::width == 0);
  };
  const auto is_aligned = [&](const StridedCopy& copy) { return has_packs(copy.from) && has_packs(copy.to); };
  for (int64_t first = 0; first < std::ssize(op.copies); first += kCopiesPerLaunch) {
    const auto copies =
        op.copies.subspan(first, smaller<int64_t>(kCopiesPerLaunch, std::ssize(op.copies) - first));
    if (std::ranges::all_of(copies, is_aligned)) {
      copy_packs<AlignedAccess>(copies, op.groups, backend);
    } else {
      copy_packs<RaggedAccess>(copies, op.groups, backend);
    }
  }
}

}  // namespace tigon
