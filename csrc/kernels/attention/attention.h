// Softmax attention within each of the samples packed into T rows, with H query and G key heads of size
// d <= 256. Query head h reads key head h / (H / G).
//
// These kernels use no tensor cores. They are the CPU's attention and the GPU's in fp32; bf16 on Hopper has
// hopper.h, and ops/attention/attention.cpp sends the rest to PyTorch's variable-length kernel.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int64_t kMaxHeadSize = 256;

struct Attention {
  Matrix q;                   // [T, H d]
  Matrix k;                   // [T, G d]
  Matrix v;                   // [T, G d]
  const int32_t* cu_seqlens;  // [samples + 1], from 0 to T
  int64_t samples;
  int64_t head_size;
  float scale;
  bool causal;
  Matrix out;  // [T, H d] written forward, read backward
  float* lse;  // [H, T] likewise: the log of each softmax's denominator

  TIGON_INLINE int64_t heads() const { return q.cols / head_size; }
  TIGON_INLINE int64_t key_heads() const { return k.cols / head_size; }
};
TIGON_KERNEL(Attention);

struct AttentionBackward {
  Attention forward;
  Matrix grad_out;
  Matrix grad_q;  // out, and the next two
  Matrix grad_k;
  Matrix grad_v;
};
TIGON_KERNEL(AttentionBackward);

}  // namespace tigon
