#include "batch/forks.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "core/error.h"
#include "kernels/delta/delta.h"

namespace tigon {
namespace {

// Where a sample takes over its parent's state. Tokens are counted from the samples' start.
struct Fork {
  int64_t level = 0;
  int64_t parent = 0;
  int64_t token = 0;

  int64_t first_kept() const { return level > 0 ? token - kChunkRows : 0; }
};

std::vector<Fork> find_forks(Numbers row_of_token, Numbers cu_seqlens) {
  std::vector<Fork> forks;
  std::vector<int64_t> owner_of_row;
  for (int64_t sample = 0; sample + 1 < std::ssize(cu_seqlens); ++sample) {
    const Numbers rows =
        row_of_token.subspan(cu_seqlens[sample], cu_seqlens[sample + 1] - cu_seqlens[sample]);
    int64_t prefix = 0;
    while (prefix < std::ssize(rows) && rows[prefix] >= 0 && rows[prefix] < std::ssize(owner_of_row))
      ++prefix;
    for (const int64_t row : rows.subspan(prefix)) {
      require(row == std::ssize(owner_of_row),
              "fork_sequences: the rows are not in the order of their first tokens");
      owner_of_row.push_back(sample);
    }
    // The token after the boundary is shared too, so the boundary lies within the parent, and after its own
    // fork.
    const int64_t token = (prefix - 1) / kChunkRows * kChunkRows;
    if (token <= kChunkRows) {
      forks.emplace_back();
    } else {
      const int64_t parent = owner_of_row[rows[token]];
      forks.push_back({forks[parent].level + 1, parent, token});
    }
  }
  return forks;
}

}  // namespace

ForkedSequences fork_sequences(Numbers row_of_token, Numbers cu_seqlens) {
  require(!cu_seqlens.empty() && cu_seqlens.front() == 0 && cu_seqlens.back() == std::ssize(row_of_token) &&
              std::ranges::is_sorted(cu_seqlens),
          "fork_sequences: cu_seqlens must rise from 0 to the ", row_of_token.size(), " tokens");
  const std::vector<Fork> forks = find_forks(row_of_token, cu_seqlens);
  std::vector<int64_t> order(forks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, {}, [&](int64_t i) { return std::tie(forks[i].level, forks[i].parent, forks[i].token); });

  ForkedSequences result{.cu_seqlens = {0}};
  std::vector<int64_t> row_of_token_zero(forks.size());
  for (int32_t sequence = 0; sequence < std::ssize(order); ++sequence) {
    const int64_t sample = order[sequence];
    const Fork& fork = forks[sample];
    row_of_token_zero[sample] = std::ssize(result.tokens) - fork.first_kept();
    for (int64_t token = cu_seqlens[sample] + fork.first_kept(); token < cu_seqlens[sample + 1]; ++token)
      result.tokens.push_back(static_cast<int32_t>(token));
    result.cu_seqlens.push_back(static_cast<int32_t>(result.tokens.size()));
    result.children.resize(result.tokens.size() / kChunkRows * 2);
    result.level_ends.resize(fork.level + 1);
    result.level_ends.back() = sequence + 1;
    if (fork.level == 0) continue;
    int32_t* children = &result.children.at(
        2 * boundary_before(static_cast<int>(row_of_token_zero[fork.parent] + fork.token)));
    if (children[0] == children[1]) children[0] = sequence;
    children[1] = sequence + 1;
  }
  return result;
}

}  // namespace tigon
