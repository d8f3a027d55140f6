#include "batch/balancing.h"

#include <algorithm>
#include <numeric>
#include <queue>

#include "core/arithmetic.h"
#include "core/error.h"

namespace tigon {
namespace {

Indices dearest_first(Numbers costs) {
  Indices order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int32_t index) { return costs[index]; });
  return order;
}

}  // namespace

Indices deal_units(Numbers costs, int64_t ranks, int64_t size) {
  require(ranks > 0 && size > 0, "There are ", ranks, " ranks and ", size,
          " units a micro-batch, but both must be positive");
  const int64_t batches = round_up(ceil_div(std::ssize(costs), size), ranks);
  std::vector<int64_t> totals(batches);
  std::vector<int64_t> counts(batches);
  using Open = std::pair<int64_t, int32_t>;
  std::priority_queue<Open, std::vector<Open>, std::greater<>> cheapest;
  for (int32_t batch = 0; batch < batches; ++batch) cheapest.emplace(0, batch);

  Indices places(costs.size());
  for (const int32_t unit : dearest_first(costs)) {
    const int32_t batch = cheapest.top().second;
    cheapest.pop();
    places[unit] = batch;
    totals[batch] += costs[unit];
    if (++counts[batch] < size) cheapest.emplace(totals[batch], batch);
  }

  // Every other round is dealt backwards.
  Indices turns(batches);
  int64_t turn = 0;
  for (const int32_t batch : dearest_first(totals)) {
    const int64_t round = turn / ranks;
    const int64_t seat = turn++ % ranks;
    turns[batch] = static_cast<int32_t>(round * ranks + (round % 2 == 0 ? seat : ranks - 1 - seat));
  }
  for (int32_t& place : places) place = turns[place];
  return places;
}

}  // namespace tigon
