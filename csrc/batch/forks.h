// Cuts a forest's samples down to what the delta rule must run, given that a sample can continue from the
// state that another has at a chunk boundary. kernels/delta/delta.h describes the result as `Forks`.
#pragma once

#include "batch/packing.h"

namespace tigon {

struct ForkedSequences {
  Indices tokens;      // those of the samples that each sequence keeps, one sequence after another
  Indices cu_seqlens;  // of the sequences
  Indices children;    // two for each chunk boundary
  Indices level_ends;
};

// `row_of_token` must number the rows in the order in which they first occur, as `share_prefixes` does.
ForkedSequences fork_sequences(Numbers row_of_token, Numbers cu_seqlens);

}  // namespace tigon
