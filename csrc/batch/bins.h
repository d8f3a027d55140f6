#pragma once

#include "batch/packing.h"

namespace tigon {

// Puts each length into a bin of that capacity, and returns its bin's number. Bins are numbered from 0 with
// no gaps. Each starts with the longest that is left, and is then filled as exactly as the others allow.
Indices fill_bins(Numbers lengths, int64_t capacity);

}  // namespace tigon
