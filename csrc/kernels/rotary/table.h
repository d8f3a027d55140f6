#pragma once

#include "kernels/rotary/rotary.h"

namespace tigon {

struct RotaryTableEntry {
  RotaryTable op;

  TIGON_INLINE void operator()(int64_t token, int64_t i) const {
    const int32_t axis = op.axis[i];
    const bool is_valid_axis = axis >= 0 && axis < op.axes;
    const float position =
        is_valid_axis ? static_cast<float>(op.positions[axis * op.table.rows + token]) : NAN;
    const float angle = position * op.frequencies[i];
    *op.table.at<float>(token, i) = op.scale * cosf(angle);
    *op.table.at<float>(token, op.table.cols / 2 + i) = op.scale * sinf(angle);
  }
};

}  // namespace tigon
