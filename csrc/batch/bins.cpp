#include "batch/bins.h"

#include <map>

#include "core/error.h"

namespace tigon {
namespace {

using Waiting = std::multimap<int64_t, int32_t, std::greater<>>;

// A search costs its room for each length that it tries, so both are bounded.
constexpr int64_t kSearchedRoom = 4096;
constexpr int kMostTried = 64;

// The subset with the largest sum within `room`. It prefers long ones, since short ones fill later gaps.
std::vector<Waiting::iterator> closest_subset(Waiting& waiting, int64_t room) {
  std::vector<Waiting::iterator> last_of_sum(room + 1, waiting.end());
  int64_t best = 0;
  auto item = waiting.lower_bound(room);
  for (int tried = 0; item != waiting.end() && best < room && tried < kMostTried; ++tried) {
    const int64_t length = item->first;
    for (int64_t sum = room; sum >= length; --sum) {
      if (last_of_sum[sum] != waiting.end() || (sum > length && last_of_sum[sum - length] == waiting.end()))
        continue;
      last_of_sum[sum] = item;
      best = std::max(best, sum);
    }
    // Late in the search, go straight to what would close the gap.
    const auto closing = waiting.lower_bound(room - best);
    const bool jumps = tried >= kMostTried / 2 && closing != waiting.end() && closing->first < length;
    item = jumps ? closing : std::next(item);
  }
  std::vector<Waiting::iterator> subset;
  for (; best > 0; best -= subset.back()->first) subset.push_back(last_of_sum[best]);
  return subset;
}

}  // namespace

Indices fill_bins(Numbers lengths, int64_t capacity) {
  Waiting waiting;
  for (int32_t index = 0; index < std::ssize(lengths); ++index) {
    require(lengths[index] > 0 && lengths[index] <= capacity, "A sample of ", lengths[index],
            " tokens does not fit a row of ", capacity);
    waiting.emplace(lengths[index], index);
  }
  Indices bins(lengths.size());
  for (int32_t bin = 0; !waiting.empty(); ++bin) {
    int64_t room = capacity;
    const auto take = [&](Waiting::iterator item) {
      bins[item->second] = bin;
      room -= item->first;
      waiting.erase(item);
    };
    take(waiting.begin());
    for (auto longest = waiting.lower_bound(room); longest != waiting.end();
         longest = waiting.lower_bound(room)) {
      if (room > kSearchedRoom) {
        take(longest);
      } else {
        for (const auto item : closest_subset(waiting, room)) take(item);
      }
    }
  }
  return bins;
}

}  // namespace tigon
