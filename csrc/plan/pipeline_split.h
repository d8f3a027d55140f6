// Assigns a model's layers to a pipeline's stages. Stage s runs on rank s % ranks.
#pragma once

#include <cstdint>
#include <vector>

namespace tigon {

// What the first rank spends on the vision tower, and the last on the head, in units of a layer's cost.
struct EndCosts {
  double first = 0;
  double last = 0;
};

// Returns each stage's number of layers, at least one, such that the busiest rank has as little to do as it
// can.
std::vector<int64_t> split_layers(int64_t layers, int64_t ranks, int64_t stages_per_rank, EndCosts ends);

}  // namespace tigon
