// The experts' two GEMMs for decoding, where each expert has few tokens and the time goes into reading the
// chosen experts' weights. For the (token, choice) pair p that chose expert e:
//   activated[p] = weights[p] * silu(gate) * up,   [gate | up] = gate_up[e] x[p / K], rounded to bf16
//   rows[p]      = down[e] activated[p]
// A pair whose expert is on another rank is not written, and gets -1 in `row_of_pair`.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// A work item is up to kPairsPerWorkItem of one expert's pairs. Each item reads all of its expert's weights,
// so those of an expert with several items come from L2.
constexpr int kPairsPerWorkItem = 32;
struct ExpertWorkItem {
  int32_t expert;
  int32_t first;  // an index into `sorted_pairs`
  int32_t count;
};

struct DecodeExperts {
  Matrix x;               // [T, D]
  const int32_t* chosen;  // [T, K]
  const float* weights;   // [T, K]
  int64_t top_k;
  int64_t first_expert;
  int64_t experts;             // E
  Matrix gate_up;              // [E 2F, D]
  Matrix down;                 // [E D, F]
  Matrix activated;            // [T K, F] scratch
  Matrix rows;                 // [T K, D] out
  int32_t* row_of_pair;        // [T K] out: p, or -1
  int32_t* sorted_pairs;       // [T K] scratch
  ExpertWorkItem* work_items;  // [max_work_items()] scratch
  int32_t* work_item_count;    // one value, scratch

  TIGON_INLINE int64_t pairs() const { return x.rows * top_k; }
  int64_t max_work_items() const { return experts + pairs() / kPairsPerWorkItem; }
};
void run(const DecodeExperts& op, const Gpu& gpu);

// The kernel needs aligned bf16 with D and F in multiples of 128, and beats the grouped GEMM only for few
// tokens. `all_experts` is the number of experts that the tokens chose from. The outputs need not be set yet.
bool prefers_decode_kernel(const DecodeExperts& op, int64_t all_experts);

}  // namespace tigon
