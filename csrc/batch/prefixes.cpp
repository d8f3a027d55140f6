#include "batch/prefixes.h"

#include <map>

#include "core/error.h"

namespace tigon {
namespace {

constexpr int32_t kNoRow = -1;

// A trie of rows. Most rows continue the one before them, so only the others are indexed.
class Forest {
 public:
  // Returns the row with this key that continues `parent`, or kNoRow.
  int32_t find(int32_t parent, int64_t key) const {
    const Edge edge{parent, key};
    if (parent + 1 < std::ssize(edges_) && edges_[parent + 1] == edge) return parent + 1;
    const auto branch = branches_.find(edge);
    return branch == branches_.end() ? kNoRow : branch->second;
  }

  int32_t add(int32_t parent, int64_t key) {
    const auto row = static_cast<int32_t>(edges_.size());
    edges_.emplace_back(parent, key);
    if (row != parent + 1) branches_.emplace(edges_.back(), row);
    return row;
  }

 private:
  using Edge = std::pair<int32_t, int64_t>;  // a row's parent and key

  std::vector<Edge> edges_;
  std::map<Edge, int32_t> branches_;
};

}  // namespace

Indices share_prefixes(Numbers keys, Numbers lengths, Numbers limits) {
  check_lengths(lengths, std::ssize(keys));
  require(limits.size() == lengths.size(), "share_prefixes: there are ", limits.size(), " limits for ",
          lengths.size(), " samples");
  Forest forest;
  Indices rows;
  rows.reserve(keys.size());
  for (size_t sample = 0; sample < lengths.size(); ++sample) {
    int32_t parent = kNoRow;
    for (int64_t token = 0; token < lengths[sample]; ++token) {
      const int64_t key = keys[rows.size()];
      const int32_t found = token < limits[sample] ? forest.find(parent, key) : kNoRow;
      parent = rows.emplace_back(found != kNoRow ? found : forest.add(parent, key));
    }
  }
  return rows;
}

}  // namespace tigon
