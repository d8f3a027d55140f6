// Samples the next token of each of R sequences from its V logits, and advances the sequence's state.
//
// Sampling uses the Gumbel-max trick: the token is the argmax of logit / temperature + Gumbel noise. The
// noise is a hash of the sequence's seed, the number of tokens it has generated and the candidate token. A
// result therefore does not depend on the row, the batch or the device.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// The rows of the decoding state, which has one column for each sequence. The first four are the fields of
// CacheRange in kernels/cached_attention/cached_attention.h.
enum SequenceField : int64_t {
  kPromptStart,
  kPromptLength,
  kGeneratedStart,
  kGenerated,  // the number of tokens generated so far
  kActive,
  kToken,  // the next input token, or -1 in an inactive row
  kPosition,
  kSeedLow,
  kSeedHigh,
  kSequenceFields,
};

struct Sampling {
  float temperature;  // 0 is greedy, and takes the first of the largest logits.
  int64_t top_k;      // 0 keeps all tokens.
  // top_p applies to the tokens that top_k keeps. Both also keep any token that ties with the last one kept.
  float top_p;
};

// A row becomes inactive once it has sampled a stop token or N tokens. An inactive row is neither read nor
// written.
struct Sample {
  Matrix logits;  // [R, V]
  Sampling sampling;
  const int32_t* stop_tokens;
  int64_t stop_count;
  int32_t* state;          // [kSequenceFields, R] in and out
  int64_t max_new_tokens;  // N
  int32_t* tokens;         // [R, N] out, in column kGenerated
  // [R, N] out, in column kGenerated. The log-probability is over all V tokens at the temperature, or at 1
  // when greedy. It is NaN if any logit is.
  float* log_probs;

  TIGON_INLINE int32_t& field(SequenceField name, int64_t row) const {
    return state[name * logits.rows + row];
  }
};
TIGON_KERNEL(Sample);

}  // namespace tigon
