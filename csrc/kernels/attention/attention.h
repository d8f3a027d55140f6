// Variable-length softmax attention over sequences that are packed into T rows, with H query heads and G KV
// heads of dimension d <= 256. Query head h reads KV head h / (H / G).
//
// These kernels use no tensor cores. They serve the CPU, and fp32 on a GPU. tiled.h has the kernels for bf16,
// and layers/attention/kernels.cpp chooses among all of them.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int64_t kMaxHeadDim = 256;

// A sequence's tokens are numbered from 0. Those before `prefix` have a key and a value, but no query.
struct Sequence {
  int start;        // the row of k and v that holds token 0
  int query_start;  // the row of q that would hold token 0
  int prefix;
  int length;
};

struct Attention {
  Matrix q;                   // [Q, H d]
  Matrix k;                   // [T, G d]
  Matrix v;                   // [T, G d]
  const int32_t* cu_seqlens;  // [num_seqs + 1], from 0 to T
  int64_t num_seqs;
  int64_t head_dim;
  float scale;
  bool causal;
  Matrix out;  // [Q, H d] out, and an input of the backward pass
  float* lse;  // [H, Q] out, and an input of the backward pass: each row's log-sum-exp
  // Optional, [num_seqs + 1], from 0 to Q. With it, only the last tokens of each sequence have queries, as
  // when the others are a shared prefix. Without it, Q is T.
  const int32_t* cu_seqlens_q = nullptr;

  TIGON_INLINE const int32_t* query_offsets() const {
    return cu_seqlens_q != nullptr ? cu_seqlens_q : cu_seqlens;
  }

  TIGON_INLINE Sequence sequence(int64_t index) const {
    const int32_t* queries = query_offsets() + index;
    const int length = cu_seqlens[index + 1] - cu_seqlens[index];
    return {cu_seqlens[index], queries[1] - length, length - (queries[1] - queries[0]), length};
  }

  TIGON_INLINE int64_t heads() const { return q.cols / head_dim; }
  TIGON_INLINE int64_t kv_heads() const { return k.cols / head_dim; }
};
TIGON_KERNEL(Attention);

struct AttentionBackward {
  Attention forward;
  Matrix grad_out;  // [Q, H d]
  Matrix grad_q;    // [Q, H d] out
  Matrix grad_k;    // [T, G d] out
  Matrix grad_v;    // [T, G d] out
};
TIGON_KERNEL(AttentionBackward);

}  // namespace tigon
