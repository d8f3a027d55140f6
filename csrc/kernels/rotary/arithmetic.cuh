// The arithmetic that RotateForward's kernel shares with the GEMM epilogue that can replace it. The backward
// pass may recompute with one what the forward pass computed with the other, so they must give the same bits.
//
// Both sum a head's squares in one order: `sum_of_squares` takes each two adjacent pairs, and a binary tree
// then adds the second half of those sums to the first, again and again.
#pragma once

namespace tigon {

inline __device__ float sum_of_squares(float a0, float a1, float b0, float b1) {
  return __fmaf_rn(a0, a0, __fmaf_rn(a1, a1, __fmaf_rn(b0, b0, __fmul_rn(b1, b1))));
}

inline __device__ float2 rotate_pair(float a, float b, float cosine, float sine) {
  return {__fmaf_rn(a, cosine, -__fmul_rn(b, sine)), __fmaf_rn(b, cosine, __fmul_rn(a, sine))};
}

}  // namespace tigon
