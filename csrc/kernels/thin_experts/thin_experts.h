// The experts' two products where each expert has a few tokens, as in decoding, so that the time is that of
// reading the chosen experts' weights. Nothing is sorted: a block looks through the choices for its expert.
//   activated[p] = weights[p] * silu(gate) * up,   [gate | up] = gate_up[e] x[p / K], rounded to bf16
//   rows[p]      = down[e] activated[p]
// where pair p chose expert e. Pairs whose expert is elsewhere are not written, and get -1 in `row_of_pair`.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

struct ThinExperts {
  Matrix x;               // [T, D]
  const int32_t* chosen;  // [T, K]
  const float* weights;   // [T, K]
  int64_t top_k;
  int64_t first_expert;
  int64_t experts;       // E
  Matrix gate_up;        // [E 2F, D]
  Matrix down;           // [E D, F]
  Matrix activated;      // [T K, F] scratch
  Matrix rows;           // [T K, D] out
  int32_t* row_of_pair;  // [T K] out: p, or -1
};
void run(const ThinExperts& op, const Gpu& gpu);

// It takes aligned bf16, D and F in multiples of 128, and few enough tokens to be faster than grouped
// products. `all_experts` are those that the tokens chose from. The outputs need not be set yet.
bool suits(const ThinExperts& op, int64_t all_experts);

}  // namespace tigon
