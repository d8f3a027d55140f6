// One pair of kernels moves all rows: embeddings, the interpolated position table, media and deepstack
// injection, padding, labelled rows, and the experts' dispatch and combine.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// out[r] = base[r] + sum_k weights[r, k] * source[index[r, k]], summed in fp32.
// A negative index adds nothing. An index past the source gives NaN and reads nothing. `out` may be `base`.
struct GatherRows {
  Matrix source;                   // [S, D]
  const int32_t* index;            // [R, K]
  int64_t taps = 1;                // K
  const float* weights = nullptr;  // [R, K] optional
  Matrix base;                     // [R, D] optional
  Matrix out;                      // [R, D]
};
TIGON_KERNEL(GatherRows);

// The transpose: table[index[r, k]] += weights[r, k] * rows[r]. Sorted indices let one thread own each sum,
// so it is fp32, rounded once, and needs no atomics.
struct ScatterRows {
  Matrix rows;                  // [R, D]
  const int32_t* sorted_index;  // [R * K] the indices, ascending
  const int64_t* order;         // [R * K] where each came from, as r * K + k
  int64_t taps = 1;
  const float* weights = nullptr;
  Matrix table;  // [S, D] in and out
};
TIGON_KERNEL(ScatterRows);

}  // namespace tigon
