// Deals a model's layers out to a pipeline's stages. Stage s runs on rank s % ranks.
#pragma once

#include <cstdint>
#include <vector>

namespace tigon {

// What the first rank spends on the tower, and the last on the head, in layers.
struct Ends {
  double first = 0;
  double last = 0;
};

// Each stage's layers, at least one, such that the busiest rank has as little to do as it can.
std::vector<int64_t> split_layers(int64_t layers, int64_t ranks, int64_t stages_each, Ends ends);

}  // namespace tigon
