// The layout of the expert-parallel all-to-all: which of R ranks each token is sent to, and in which send
// slot. Rank r holds the E experts from first_expert + r * E on. A token is sent to a rank once, however many
// of its top-k experts are there, and is never sent to `own_rank`.
//
// The all-to-all is split into two chunks. The fixed chunk has `fixed_slots` send slots for each other rank,
// whatever the routing, so it can leave before anything is counted. It takes only tokens that choose at most
// `max_fixed_choices` of the destination's experts, which bounds the work that it brings. The remainder chunk
// takes all other tokens.
#pragma once

#include "core/backend.h"
#include "kernels/expert_sort/expert_sort.h"

namespace tigon {

struct DispatchShape {
  const int32_t* chosen;  // [T, K]
  int64_t tokens;
  int64_t top_k;
  int64_t first_expert;
  int64_t experts;  // E
  int64_t ranks;
  int64_t own_rank;
  int64_t fixed_slots;
  int64_t max_fixed_choices;

  TIGON_INLINE int64_t fixed_chunk_slots() const { return (ranks - 1) * fixed_slots; }
  int64_t max_send_slots() const {
    return fixed_chunk_slots() + slots_for(tokens * smaller(top_k, ranks - 1), 2 * ranks);
  }
};

// Gives each (token, rank) its bucket: 2r if it qualifies for the fixed chunk, 2r + 1 if it does not, and -1
// if the token is not sent to rank r.
struct BucketTokens {
  DispatchShape shape;
  int32_t* buckets;  // [T, R] out
};
TIGON_KERNEL(BucketTokens);

// Assigns the S send slots, after SortByExpert has sorted the tokens by bucket. It does not write to a send
// slot that stays empty.
struct AssignSendSlots {
  DispatchShape shape;
  const float* weights;     // [T, K]
  const int32_t* offsets;   // [2R + 1]
  int32_t* slots_of_token;  // [T, R] in: the sort's slots. Out: the send slots, or -1.
  int32_t* token_of_slot;   // [S] out
  // [S, 2K] out: the token's routing weights, then its experts. The destination's experts are numbered from
  // 1, and 0 stands for an expert on another rank.
  float* routing;
  // [T, R, 2] out. Summed over T, it gives each rank's send slots and expert choices in the remainder chunk.
  float* partial_counts;
};
TIGON_KERNEL(AssignSendSlots);

}  // namespace tigon
