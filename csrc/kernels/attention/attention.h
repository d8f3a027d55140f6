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

struct Attention {
  Matrix q;                   // [T, H d]
  Matrix k;                   // [T, G d]
  Matrix v;                   // [T, G d]
  const int32_t* cu_seqlens;  // [num_seqs + 1], from 0 to T
  int64_t num_seqs;
  int64_t head_dim;
  float scale;
  bool causal;
  Matrix out;  // [T, H d] out, and an input of the backward pass
  float* lse;  // [H, T] out, and an input of the backward pass: each row's log-sum-exp

  TIGON_INLINE int64_t heads() const { return q.cols / head_dim; }
  TIGON_INLINE int64_t kv_heads() const { return k.cols / head_dim; }
};
TIGON_KERNEL(Attention);

struct AttentionBackward {
  Attention forward;
  Matrix grad_out;  // [T, H d]
  Matrix grad_q;    // [T, H d] out
  Matrix grad_k;    // [T, G d] out
  Matrix grad_v;    // [T, G d] out
};
TIGON_KERNEL(AttentionBackward);

}  // namespace tigon
