#pragma once

#include "batch/packing.h"

namespace tigon {

// Packs the lengths into bins of `capacity`, and returns each length's bin. Bins are numbered from 0 with no
// gaps. Each bin starts with the longest sample that is left, and is then filled as exactly as the others
// allow.
Indices fill_bins(Numbers lengths, int64_t capacity);

}  // namespace tigon
