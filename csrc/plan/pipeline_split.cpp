#include "plan/pipeline_split.h"

#include <algorithm>

#include "core/error.h"

namespace tigon {

std::vector<int64_t> split_layers(int64_t layers, int64_t ranks, int64_t stages_per_rank, EndCosts ends) {
  require(ranks * stages_per_rank <= layers, ranks * stages_per_rank, " stages need as many layers, not ",
          layers);
  std::vector<int64_t> rank_layers(ranks, stages_per_rank);
  std::vector<double> loads(rank_layers.begin(), rank_layers.end());
  loads.front() += ends.first;
  loads.back() += ends.last;
  for (int64_t left = layers - ranks * stages_per_rank; left > 0; --left) {
    const auto idlest = std::ranges::min_element(loads);
    ++*idlest;
    ++rank_layers[idlest - loads.begin()];
  }

  std::vector<int64_t> stages(ranks * stages_per_rank);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (int64_t stage = 0; stage < stages_per_rank; ++stage) {
      // The stages with the tower and the head are their ranks' shortest.
      const int64_t order = rank == 0 ? stages_per_rank - 1 - stage : stage;
      stages[stage * ranks + rank] =
          rank_layers[rank] / stages_per_rank + (order < rank_layers[rank] % stages_per_rank ? 1 : 0);
    }
  }
  return stages;
}

}  // namespace tigon
