#pragma once

#include "core/arithmetic.h"
#include "core/backend.h"

namespace tigon {

// Each expert's rows start on a multiple of this, which is the K of one MMA, so that no MMA of the wgrad GEMM
// mixes experts.
constexpr int64_t kGroupAlignment = 16;
constexpr int64_t kMaxLocalExperts = 1024;
constexpr int64_t kMaxSortChunks = 128;

// Returns enough slots for any routing, so that no count has to be read back to the host.
constexpr int64_t slots_for(int64_t pairs, int64_t experts) {
  return round_up(pairs + experts * (kGroupAlignment - 1), kGroupAlignment);
}

// Computes the permutation that groups tokens by expert. It sorts the T * K (token, choice) pairs stably into
// S slots, which are the rows of the grouped GEMMs. A pair whose expert is outside [first_expert,
// first_expert + E) gets slot -1, and a slot with no pair holds -1.
struct SortByExpert {
  const int32_t* expert_of_pair;  // [T * K]
  int64_t pairs;
  int64_t top_k;
  int64_t first_expert;
  int64_t experts;         // E
  int32_t* offsets;        // [E + 1] out: expert e owns slots [offsets[e], offsets[e + 1])
  int32_t* slot_of_pair;   // [T * K] out
  int32_t* pair_of_slot;   // [S] out
  int32_t* token_of_slot;  // [S] out
  int32_t* by_size;        // [E] out: the experts, stably sorted by descending slot count
  int32_t* scratch;        // [kMaxSortChunks, E]

  TIGON_INLINE int local_expert(int64_t pair) const {
    const int64_t expert = pair < pairs ? expert_of_pair[pair] - first_expert : -1;
    return expert >= 0 && expert < experts ? static_cast<int>(expert) : -1;
  }

  TIGON_INLINE void place(int64_t pair, int32_t slot) const {
    slot_of_pair[pair] = slot;
    if (slot < 0) return;
    pair_of_slot[slot] = static_cast<int32_t>(pair);
    token_of_slot[slot] = static_cast<int32_t>(pair / top_k);
  }
};
TIGON_KERNEL(SortByExpert);

}  // namespace tigon
