// Decode attention: in each of R rows, one new token attends to its sequence's KV cache. There are H query
// heads and G KV heads of dimension d, a multiple of 8 up to 256. Query head h reads KV head h / (H / G).
//
// A sequence occupies two ranges of the cache's rows: its prompt, which other sequences may share, and its
// generated tokens. The new key and value are appended to the second range, which no other row may read. Each
// cached byte is read once.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// The rows of the KV cache that hold one sequence.
struct CacheRange {
  int prompt_start;
  int prompt_length;
  int generated_start;
  int generated_length;

  TIGON_INLINE int length() const { return prompt_length + generated_length; }
  TIGON_INLINE int row(int token) const {
    return token < prompt_length ? prompt_start + token : generated_start + token - prompt_length;
  }
  TIGON_INLINE bool lies_within(int64_t rows) const {
    return smaller(smaller(prompt_start, prompt_length), smaller(generated_start, generated_length)) >= 0 &&
           int64_t{prompt_start} + prompt_length <= rows &&
           int64_t{generated_start} + generated_length < rows;
  }
};

struct KvSplits {
  int of_row = 1;
  // If this is not 0, the rows of a group attend to their prompt together, and `of_row` divides only the
  // rest.
  int of_prompt = 0;

  TIGON_INLINE int total() const { return of_row + of_prompt; }
};

// The most tokens that a prompt, and a whole sequence, may have.
struct MaxLengths {
  int64_t prompt;
  int64_t sequence;
};

// An inactive row gives zeros, and a row whose range lies outside the cache gives NaN. Neither touches the
// cache.
struct CachedAttention {
  Matrix q;               // [R, H d]
  Matrix k;               // [R, G d]
  Matrix v;               // [R, G d]
  Matrix cache;           // [C, 2 G d] in and out: [k | v]
  const int32_t* ranges;  // [4, R]: the fields of CacheRange
  const int32_t* active;  // [R]: 0 for an inactive row
  int64_t head_dim;
  float scale;
  Matrix out;  // [R, H d]
  // Every `group_size` adjacent rows are likely to have the same prompt. That is a hint for speed alone.
  int64_t group_size = 1;
  // Split-KV: several thread blocks may divide a row's keys. For every head, each writes [unnormalized output
  // | row maximum | row sum] to `partials`.
  KvSplits splits;
  float* partials = nullptr;  // [R, H, splits.total(), d + 2] scratch, with more than one split

  TIGON_INLINE int heads() const { return static_cast<int>(q.cols / head_dim); }
  TIGON_INLINE int kv_heads() const { return static_cast<int>(k.cols / head_dim); }
  TIGON_INLINE CacheRange range(int64_t row) const {
    return {ranges[row], ranges[q.rows + row], ranges[2 * q.rows + row], ranges[3 * q.rows + row]};
  }
};
TIGON_KERNEL(CachedAttention);

// Returns the splits that run fastest.
inline KvSplits splits_for(const CachedAttention& /*op*/, MaxLengths /*lengths*/, const Cpu& /*cpu*/) {
  return {};
}
KvSplits splits_for(const CachedAttention& op, MaxLengths lengths, const Gpu& gpu);

}  // namespace tigon
