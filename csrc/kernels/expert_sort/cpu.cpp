#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/expert_sort/expert_sort.h"

namespace tigon {

void run(const SortByExpert& op, const Cpu& /*cpu*/) {
  std::vector<int32_t> counts(op.experts);
  for (int64_t pair = 0; pair < op.pairs; ++pair) {
    if (const int expert = op.local_expert(pair); expert >= 0) ++counts[expert];
  }
  op.offsets[0] = 0;
  for (int64_t expert = 0; expert < op.experts; ++expert) {
    op.offsets[expert + 1] =
        op.offsets[expert] + static_cast<int32_t>(round_up(counts[expert], kGroupAlignment));
  }
  std::iota(op.by_size, op.by_size + op.experts, 0);
  std::ranges::stable_sort(op.by_size, op.by_size + op.experts, std::greater{},
                           [&](int32_t expert) { return round_up(counts[expert], kGroupAlignment); });
  std::fill_n(op.pair_of_slot, slots_for(op.pairs, op.experts), -1);
  std::fill_n(op.token_of_slot, slots_for(op.pairs, op.experts), -1);
  std::vector<int32_t> next(op.offsets, op.offsets + op.experts);
  for (int64_t pair = 0; pair < op.pairs; ++pair) {
    const int expert = op.local_expert(pair);
    op.place(pair, expert < 0 ? -1 : next[expert]++);
  }
}

}  // namespace tigon
