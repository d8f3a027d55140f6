#pragma once

#include "core/access.h"
#include "kernels/rearrange/rearrange.h"

namespace tigon {

struct MoveElement {
  static constexpr int kMoves = 6;
  Move moves[kMoves];
  uint32_t groups;

  TIGON_INLINE void operator()(int64_t which, int64_t index) const {
    const Move move = moves[which];
    const auto cols = static_cast<uint32_t>(move.from.first.cols);
    const auto place = static_cast<uint32_t>(index);
    const uint32_t row = place / (cols * groups);
    if (row >= move.from.first.rows) return;
    // Neighbouring threads write neighbouring elements.
    const bool groups_first = move.to.col_stride != 1;
    const uint32_t group = groups_first ? place % groups : place / cols % groups;
    const uint32_t col = groups_first ? place / groups % cols : place % cols;
    const int64_t from = group * move.from.group_stride + col * move.from.col_stride;
    const int64_t to = group * move.to.group_stride + col * move.to.col_stride;
    const float before = move.accumulate ? element(move.to.first, row, to) : 0.0F;
    set_element(move.to.first, row, to, before + move.factor * element(move.from.first, row, from));
  }
};

template <class Backend>
void run_loops(const Rearrange& op, const Backend& backend) {
  for (int64_t first = 0; first < std::ssize(op.moves); first += MoveElement::kMoves) {
    MoveElement body{.groups = static_cast<uint32_t>(op.groups)};
    const auto count = smaller<int64_t>(MoveElement::kMoves, std::ssize(op.moves) - first);
    int64_t largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      body.moves[i] = op.moves[first + i];
      largest = larger(largest, body.moves[i].from.first.rows * body.moves[i].from.first.cols * op.groups);
    }
    for_each_pack<1>(backend, count, largest, body);
  }
}

}  // namespace tigon
