#pragma once

#include "core/access.h"
#include "kernels/address/address.h"

namespace tigon {

// The peer's own number for a token's choice, from 1, or 0 if it is elsewhere.
TIGON_INLINE int64_t number_at(const Visits& visits, int64_t token, int64_t peer, int64_t choice) {
  const int64_t expert =
      visits.chosen[token * visits.top_k + choice] - visits.first_expert - peer * visits.experts;
  return peer != visits.own && expert >= 0 && expert < visits.experts ? expert + 1 : 0;
}

TIGON_INLINE int choices_at(const Visits& visits, int64_t token, int64_t peer) {
  int count = 0;
  for (int64_t k = 0; k < visits.top_k; ++k) count += number_at(visits, token, peer, k) > 0 ? 1 : 0;
  return count;
}

struct AddressOne {
  Address op;

  TIGON_INLINE void operator()(int64_t token, int64_t peer) const {
    const int choices = choices_at(op.visits, token, peer);
    op.parcels[token * op.visits.peers + peer] =
        choices == 0 ? -1 : static_cast<int32_t>(2 * peer + (choices > op.visits.light ? 1 : 0));
  }
};

struct SeatOne {
  Seat op;

  TIGON_INLINE void operator()(int64_t token, int64_t peer) const {
    const Visits& visits = op.visits;
    const int64_t visit = token * visits.peers + peer;
    const int64_t slot = op.seat_of_visit[visit];
    const int64_t place = slot - op.offsets[2 * peer];
    const bool waits = slot >= 0 && place >= leading(peer);
    op.tallies[2 * visit] = token == 0 ? static_cast<float>(waiting(peer)) : 0.0F;
    op.tallies[2 * visit + 1] = waits ? static_cast<float>(choices_at(visits, token, peer)) : 0.0F;
    if (slot < 0) return;

    int64_t seat = (peer - (peer > visits.own ? 1 : 0)) * visits.lead + place;
    if (waits) {
      seat = visits.lead_seats() + place - leading(peer);
      for (int64_t earlier = 0; earlier < peer; ++earlier) seat += waiting(earlier);
    }
    op.seat_of_visit[visit] = static_cast<int32_t>(seat);
    op.token_of_seat[seat] = static_cast<int32_t>(token);
    float* ticket = op.tickets + seat * 2 * visits.top_k;
    for (int64_t k = 0; k < visits.top_k; ++k) {
      ticket[k] = op.weights[token * visits.top_k + k];
      ticket[visits.top_k + k] = static_cast<float>(number_at(visits, token, peer, k));
    }
  }

  // How many of a peer's slots go in the first wave, and in the second.
  TIGON_INLINE int64_t leading(int64_t peer) const {
    return smaller(op.visits.lead, int64_t{op.offsets[2 * peer + 1] - op.offsets[2 * peer]});
  }
  TIGON_INLINE int64_t waiting(int64_t peer) const {
    return op.offsets[2 * peer + 2] - op.offsets[2 * peer] - leading(peer);
  }
};

template <class Backend>
void run_loops(const Address& op, const Backend& backend) {
  for_each_pack<1>(backend, op.visits.tokens, op.visits.peers, AddressOne{op});
}

template <class Backend>
void run_loops(const Seat& op, const Backend& backend) {
  for_each_pack<1>(backend, op.visits.tokens, op.visits.peers, SeatOne{op});
}

}  // namespace tigon
