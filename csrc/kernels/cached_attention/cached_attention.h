// Attention of one new token in each of R rows over its sequence so far, with H query and G key heads of size
// d, a multiple of 8 up to 256. Query head h reads key head h / (H / G).
//
// A sequence's past is two runs of the cache's rows: its prompt's, which others may share, and its own. The
// new key and value join the end of its own, which no other row may read. Each cached byte is read once.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

struct Past {
  int prompt_start;
  int prompt_length;
  int own_start;
  int own_length;

  TIGON_INLINE int length() const { return prompt_length + own_length; }
  TIGON_INLINE int row(int token) const {
    return token < prompt_length ? prompt_start + token : own_start + token - prompt_length;
  }
  TIGON_INLINE bool lies_within(int64_t rows) const {
    return smaller(smaller(prompt_start, prompt_length), smaller(own_start, own_length)) >= 0 &&
           int64_t{prompt_start} + prompt_length <= rows && int64_t{own_start} + own_length < rows;
  }
};

// An idle row gives zeros, and one whose past lies outside the cache gives NaN. Neither touches the cache.
struct CachedAttention {
  Matrix q;              // [R, H d]
  Matrix k;              // [R, G d]
  Matrix v;              // [R, G d]
  Matrix cache;          // [C, 2 G d] in and out: [k | v]
  const int32_t* pasts;  // [4, R]: the fields of Past
  const int32_t* live;   // [R]: 0 for an idle row
  int64_t head_size;
  float scale;
  Matrix out;  // [R, H d]
  // Several blocks may share a row's keys. Each leaves [sums | largest score | denominator] for every head.
  int64_t splits = 1;
  float* partials = nullptr;  // [R, H, splits, d + 2] scratch, with more than one split

  TIGON_INLINE int heads() const { return static_cast<int>(q.cols / head_size); }
  TIGON_INLINE int key_heads() const { return static_cast<int>(k.cols / head_size); }
  TIGON_INLINE Past past(int64_t row) const {
    return {pasts[row], pasts[q.rows + row], pasts[2 * q.rows + row], pasts[3 * q.rows + row]};
  }
};
TIGON_KERNEL(CachedAttention);

// The number that runs fastest, if no sequence is longer than `max_seqlen`.
inline int64_t splits_for(const CachedAttention& /*op*/, int64_t /*max_seqlen*/, const Cpu& /*cpu*/) {
  return 1;
}
int64_t splits_for(const CachedAttention& op, int64_t max_seqlen, const Gpu& gpu);

}  // namespace tigon
