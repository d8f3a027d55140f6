#pragma once

#include "core/access.h"
#include "kernels/dispatch_layout/dispatch_layout.h"

namespace tigon {

// Returns the number, from 1, of a token's chosen expert among those of `rank`, or 0 if it is not there.
TIGON_INLINE int64_t expert_on_rank(const DispatchShape& shape, int64_t token, int64_t rank, int64_t choice) {
  const int64_t expert =
      shape.chosen[token * shape.top_k + choice] - shape.first_expert - rank * shape.experts;
  return rank != shape.own_rank && expert >= 0 && expert < shape.experts ? expert + 1 : 0;
}

TIGON_INLINE int choices_on_rank(const DispatchShape& shape, int64_t token, int64_t rank) {
  int count = 0;
  for (int64_t k = 0; k < shape.top_k; ++k) count += expert_on_rank(shape, token, rank, k) > 0 ? 1 : 0;
  return count;
}

struct BucketToken {
  BucketTokens op;

  TIGON_INLINE void operator()(int64_t token, int64_t rank) const {
    const int choices = choices_on_rank(op.shape, token, rank);
    op.buckets[token * op.shape.ranks + rank] =
        choices == 0 ? -1 : static_cast<int32_t>(2 * rank + (choices > op.shape.max_fixed_choices ? 1 : 0));
  }
};

struct AssignSendSlot {
  AssignSendSlots op;

  TIGON_INLINE void operator()(int64_t token, int64_t rank) const {
    const DispatchShape& shape = op.shape;
    const int64_t entry = token * shape.ranks + rank;
    const int64_t sorted_slot = op.slots_of_token[entry];
    const int64_t position = sorted_slot - op.offsets[2 * rank];
    const bool in_remainder = sorted_slot >= 0 && position >= fixed_count(rank);
    op.partial_counts[2 * entry] = token == 0 ? static_cast<float>(remainder_count(rank)) : 0.0F;
    op.partial_counts[2 * entry + 1] =
        in_remainder ? static_cast<float>(choices_on_rank(shape, token, rank)) : 0.0F;
    if (sorted_slot < 0) return;

    int64_t send_slot = (rank - (rank > shape.own_rank ? 1 : 0)) * shape.fixed_slots + position;
    if (in_remainder) {
      send_slot = shape.fixed_chunk_slots() + position - fixed_count(rank);
      for (int64_t earlier = 0; earlier < rank; ++earlier) send_slot += remainder_count(earlier);
    }
    op.slots_of_token[entry] = static_cast<int32_t>(send_slot);
    op.token_of_slot[send_slot] = static_cast<int32_t>(token);
    float* routing_row = op.routing + send_slot * 2 * shape.top_k;
    for (int64_t k = 0; k < shape.top_k; ++k) {
      routing_row[k] = op.weights[token * shape.top_k + k];
      routing_row[shape.top_k + k] = static_cast<float>(expert_on_rank(shape, token, rank, k));
    }
  }

  // These count a rank's send slots that go in the fixed chunk, and those that go in the remainder chunk.
  TIGON_INLINE int64_t fixed_count(int64_t rank) const {
    return smaller(op.shape.fixed_slots, int64_t{op.offsets[2 * rank + 1] - op.offsets[2 * rank]});
  }
  TIGON_INLINE int64_t remainder_count(int64_t rank) const {
    return op.offsets[2 * rank + 2] - op.offsets[2 * rank] - fixed_count(rank);
  }
};

template <class Backend>
void run_loops(const BucketTokens& op, const Backend& backend) {
  for_each_pack<1>(backend, op.shape.tokens, op.shape.ranks, BucketToken{op});
}

template <class Backend>
void run_loops(const AssignSendSlots& op, const Backend& backend) {
  for_each_pack<1>(backend, op.shape.tokens, op.shape.ranks, AssignSendSlot{op});
}

}  // namespace tigon
