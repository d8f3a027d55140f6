#include "batch/bins.h"

#include <map>

#include "core/error.h"

namespace tigon {
namespace {

using Unpacked = std::multimap<int64_t, int32_t, std::greater<>>;

// A subset-sum search takes time in proportion to the free space times the lengths that it tries, so both are
// bounded.
constexpr int64_t kMaxSearchedSpace = 4096;
constexpr int kMaxTried = 64;

// Returns the subset with the largest sum within `space`. It prefers long samples, since short ones can fill
// later gaps.
std::vector<Unpacked::iterator> closest_subset(Unpacked& unpacked, int64_t space) {
  std::vector<Unpacked::iterator> last_of_sum(space + 1, unpacked.end());
  int64_t best = 0;
  auto item = unpacked.lower_bound(space);
  for (int tried = 0; item != unpacked.end() && best < space && tried < kMaxTried; ++tried) {
    const int64_t length = item->first;
    for (int64_t sum = space; sum >= length; --sum) {
      if (last_of_sum[sum] != unpacked.end() || (sum > length && last_of_sum[sum - length] == unpacked.end()))
        continue;
      last_of_sum[sum] = item;
      best = std::max(best, sum);
    }
    // Late in the search, go straight to what would close the gap.
    const auto closing = unpacked.lower_bound(space - best);
    const bool jumps = tried >= kMaxTried / 2 && closing != unpacked.end() && closing->first < length;
    item = jumps ? closing : std::next(item);
  }
  std::vector<Unpacked::iterator> subset;
  for (; best > 0; best -= subset.back()->first) subset.push_back(last_of_sum[best]);
  return subset;
}

}  // namespace

Indices fill_bins(Numbers lengths, int64_t capacity) {
  Unpacked unpacked;
  for (int32_t index = 0; index < std::ssize(lengths); ++index) {
    require(lengths[index] > 0 && lengths[index] <= capacity, "A sample of ", lengths[index],
            " tokens does not fit a row of ", capacity);
    unpacked.emplace(lengths[index], index);
  }
  Indices bins(lengths.size());
  for (int32_t bin = 0; !unpacked.empty(); ++bin) {
    int64_t space = capacity;
    const auto take = [&](Unpacked::iterator item) {
      bins[item->second] = bin;
      space -= item->first;
      unpacked.erase(item);
    };
    take(unpacked.begin());
    for (auto longest = unpacked.lower_bound(space); longest != unpacked.end();
         longest = unpacked.lower_bound(space)) {
      if (space > kMaxSearchedSpace) {
        take(longest);
      } else {
        for (const auto item : closest_subset(unpacked, space)) take(item);
      }
    }
  }
  return bins;
}

}  // namespace tigon
