#pragma once

#include "batch/packing.h"

namespace tigon {

// Deals a step's units to micro-batches of at most `size`, and gives each unit's as round * ranks + rank.
// Ranks wait for each other in every round, so a round's micro-batches cost about the same, as do the ranks'
// totals. There are as few rounds as hold all units.
Indices deal_units(Numbers costs, int64_t ranks, int64_t size);

}  // namespace tigon
