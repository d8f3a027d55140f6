// These two kernels do all indexed movement of rows: embeddings, the interpolated position table, media and
// deepstack injection, padding, labelled rows, and the experts' permutation, dispatch and combine.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Computes out[r] = base[r] + sum_k weights[r, k] * source[index[r, k]] in fp32. A negative index adds
// nothing. An index past the source gives NaN and reads nothing. `out` may alias `base`.
struct GatherRows {
  Matrix source;                   // [S, D]
  const int32_t* index;            // [R, K]
  int64_t fan_in = 1;              // K
  const float* weights = nullptr;  // [R, K] optional
  Matrix base;                     // [R, D] optional
  Matrix out;                      // [R, D]
};
TIGON_KERNEL(GatherRows);

// Computes the gather's transpose, table[index[r, k]] += weights[r, k] * rows[r]. The indices are sorted so
// that one thread owns each sum, which is then accumulated in fp32, rounded once, and needs no atomics.
struct ScatterRows {
  Matrix rows;                  // [R, D]
  const int32_t* sorted_index;  // [R * K] the indices, ascending
  const int64_t* order;         // [R * K] each index's position before the sort, as r * K + k
  int64_t fan_in = 1;
  const float* weights = nullptr;
  Matrix table;  // [S, D] in and out
};
TIGON_KERNEL(ScatterRows);

}  // namespace tigon
