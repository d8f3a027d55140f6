#pragma once

#include "batch/packing.h"

namespace tigon {

// Assigns a step's items to micro-batches of at most `size`, and returns each item's micro-batch as round *
// ranks + rank. Ranks wait for each other in every round, so the assignment gives a round's micro-batches
// about the same cost, and the ranks about the same total. It uses the fewest rounds that hold all items.
Indices balance_micro_batches(Numbers costs, int64_t ranks, int64_t size);

}  // namespace tigon
