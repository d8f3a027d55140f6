#include "plan/split.h"

#include <algorithm>

#include "core/error.h"

namespace tigon {

std::vector<int64_t> split_layers(int64_t layers, int64_t ranks, int64_t stages_each, Ends ends) {
  require(ranks * stages_each <= layers, ranks * stages_each, " stages need as many layers, not ", layers);
  std::vector<int64_t> own(ranks, stages_each);
  std::vector<double> loads(own.begin(), own.end());
  loads.front() += ends.first;
  loads.back() += ends.last;
  for (int64_t left = layers - ranks * stages_each; left > 0; --left) {
    const auto idlest = std::ranges::min_element(loads);
    ++*idlest;
    ++own[idlest - loads.begin()];
  }

  std::vector<int64_t> stages(ranks * stages_each);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (int64_t turn = 0; turn < stages_each; ++turn) {
      // The stages with the tower and the head are their ranks' shortest.
      const int64_t order = rank == 0 ? stages_each - 1 - turn : turn;
      stages[turn * ranks + rank] = own[rank] / stages_each + (order < own[rank] % stages_each ? 1 : 0);
    }
  }
  return stages;
}

}  // namespace tigon
