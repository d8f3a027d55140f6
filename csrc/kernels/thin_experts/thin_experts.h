// The experts' two products where each expert has a few tokens, as in decoding, so that the time is that of
// reading the chosen experts' weights.
//   activated[p] = weights[p] * silu(gate) * up,   [gate | up] = gate_up[e] x[p / K], rounded to bf16
//   rows[p]      = down[e] activated[p]
// where pair p chose expert e. Pairs whose expert is elsewhere are not written, and get -1 in `row_of_pair`.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Some of one expert's pairs. Each task reads all its weights, so a busy expert's come from L2.
constexpr int kThinTaskPairs = 32;
struct ThinTask {
  int32_t expert;
  int32_t first;  // in `sorted_pairs`
  int32_t count;
};

struct ThinExperts {
  Matrix x;               // [T, D]
  const int32_t* chosen;  // [T, K]
  const float* weights;   // [T, K]
  int64_t top_k;
  int64_t first_expert;
  int64_t experts;        // E
  Matrix gate_up;         // [E 2F, D]
  Matrix down;            // [E D, F]
  Matrix activated;       // [T K, F] scratch
  Matrix rows;            // [T K, D] out
  int32_t* row_of_pair;   // [T K] out: p, or -1
  int32_t* sorted_pairs;  // [T K] scratch
  ThinTask* tasks;        // [most_tasks()] scratch
  int32_t* task_count;    // one value, scratch

  TIGON_INLINE int64_t pairs() const { return x.rows * top_k; }
  int64_t most_tasks() const { return experts + pairs() / kThinTaskPairs; }
};
void run(const ThinExperts& op, const Gpu& gpu);

// It takes aligned bf16, D and F in multiples of 128, and few enough tokens to be faster than grouped
// products. `all_experts` are those that the tokens chose from. The outputs need not be set yet.
bool suits(const ThinExperts& op, int64_t all_experts);

}  // namespace tigon
