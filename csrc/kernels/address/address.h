#pragma once

#include "core/backend.h"

namespace tigon {

// Which of R peers each token must visit, where peer r holds the experts from first_expert + r * E on. A
// token visits a peer once, however many of its choices are there, and never visits `own`. The tokens travel
// in C waves of consecutive rows.
struct Address {
  const int32_t* chosen;  // [T, K]
  const float* weights;   // [T, K]
  int64_t tokens;
  int64_t top_k;
  int64_t first_expert;
  int64_t experts;  // E
  int64_t peers;
  int64_t own;
  int64_t waves;
  int32_t* parcels;  // [T, R] out: wave * R + r, or -1 for no visit
  float* tickets;    // [T, R, 2K] out: the weights, then the peer's own numbers from 1, or 0 for elsewhere
  float* tallies;    // [T, R, C, 2] out: in the token's wave, 1 for a visit and the choices that it serves
};
TIGON_KERNEL(Address);

}  // namespace tigon
