// Draws the next token of each of R sequences from its V logits, and moves the sequence on by one.
//
// The token is the largest of logit / temperature + Gumbel noise. The noise is a hash of the sequence's seed,
// the count of its tokens and the candidate, so no draw depends on the row, the batch or the device.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// Rows of the state, which has a column for each sequence. The first four are a Past, of cached_attention.h.
enum SequenceField : int64_t {
  kPromptStart,
  kPromptLength,
  kOwnStart,
  kDrawn,  // tokens so far
  kLive,
  kToken,  // the next input, or -1 in an idle row
  kPosition,
  kSeedLow,
  kSeedHigh,
  kSequenceFields,
};

struct Sampling {
  float temperature;  // 0 takes the first largest logit.
  int64_t top_k;      // 0 keeps all.
  float top_p;        // of what top_k keeps. Under both, ties with the last one kept stay too.
};

// A row goes idle once it has drawn a stop token or N tokens. Nothing of an idle row is read or written.
struct Sample {
  Matrix logits;  // [R, V]
  Sampling how;
  const int32_t* stops;
  int64_t stop_count;
  int32_t* state;    // [kSequenceFields, R] in and out
  int64_t most;      // N
  int32_t* tokens;   // [R, N] out, at kDrawn
  float* log_probs;  // likewise: at the temperature, or at 1 for 0, and among all V. NaN if a logit is.

  TIGON_INLINE int32_t& field(SequenceField name, int64_t row) const {
    return state[name * logits.rows + row];
  }
};
TIGON_KERNEL(Sample);

}  // namespace tigon
