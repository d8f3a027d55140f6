#include "batch/balancing.h"

#include <algorithm>
#include <numeric>
#include <queue>

#include "core/arithmetic.h"
#include "core/error.h"

namespace tigon {
namespace {

Indices by_descending_cost(Numbers costs) {
  Indices order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int32_t index) { return costs[index]; });
  return order;
}

}  // namespace

Indices balance_micro_batches(Numbers costs, int64_t ranks, int64_t size) {
  require(ranks > 0 && size > 0, "There are ", ranks, " ranks and ", size,
          " items in a micro-batch, but both must be positive");
  const int64_t batches = round_up(ceil_div(std::ssize(costs), size), ranks);
  std::vector<int64_t> totals(batches);
  std::vector<int64_t> counts(batches);
  using CostAndBatch = std::pair<int64_t, int32_t>;
  std::priority_queue<CostAndBatch, std::vector<CostAndBatch>, std::greater<>> cheapest;
  for (int32_t batch = 0; batch < batches; ++batch) cheapest.emplace(0, batch);

  Indices assignment(costs.size());
  for (const int32_t item : by_descending_cost(costs)) {
    const int32_t batch = cheapest.top().second;
    cheapest.pop();
    assignment[item] = batch;
    totals[batch] += costs[item];
    if (++counts[batch] < size) cheapest.emplace(totals[batch], batch);
  }

  // Every other round goes through the ranks in reverse, which evens out their totals.
  Indices position_of_batch(batches);
  int64_t order = 0;
  for (const int32_t batch : by_descending_cost(totals)) {
    const int64_t round = order / ranks;
    const int64_t rank = order++ % ranks;
    position_of_batch[batch] =
        static_cast<int32_t>(round * ranks + (round % 2 == 0 ? rank : ranks - 1 - rank));
  }
  for (int32_t& assigned : assignment) assigned = position_of_batch[assigned];
  return assignment;
}

}  // namespace tigon
