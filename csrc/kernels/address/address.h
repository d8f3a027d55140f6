// Which of R peers each token must visit, and its seat in the messages. Peer r holds the experts from
// first_expert + r * E on. A token visits a peer once, however many of its choices are there, and never
// visits `own`.
//
// The first wave has `lead` seats for each other peer, whatever the routing, so it can leave before anything
// is counted. It takes only light visits, those of at most `light` choices, which bounds the work that it
// brings. The second wave takes all the rest.
#pragma once

#include "core/backend.h"
#include "kernels/dispatch/dispatch.h"

namespace tigon {

struct Visits {
  const int32_t* chosen;  // [T, K]
  int64_t tokens;
  int64_t top_k;
  int64_t first_expert;
  int64_t experts;  // E
  int64_t peers;
  int64_t own;
  int64_t lead;
  int64_t light;

  TIGON_INLINE int64_t lead_seats() const { return (peers - 1) * lead; }
  int64_t most_seats() const {
    return lead_seats() + slots_for(tokens * smaller(top_k, peers - 1), 2 * peers);
  }
};

struct Address {
  Visits visits;
  int32_t* parcels;  // [T, R] out: 2r for a light visit, 2r + 1 for another, and -1 for none
};
TIGON_KERNEL(Address);

// Follows the Dispatch of the parcels. It writes nothing to a seat that stays empty.
struct Seat {
  Visits visits;
  const float* weights;    // [T, K]
  const int32_t* offsets;  // [2R + 1]
  int32_t* seat_of_visit;  // [T, R] in: Dispatch's slots. Out: the seats, or -1.
  int32_t* token_of_seat;  // [S] out
  float* tickets;          // [S, 2K] out: the weights, then the peer's own numbers from 1, or 0 for elsewhere
  float* tallies;          // [T, R, 2] out: they add up to each peer's seats and choices in the second wave
};
TIGON_KERNEL(Seat);

}  // namespace tigon
