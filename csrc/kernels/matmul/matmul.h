// Matrix products over G groups of rows whose sizes stay on the GPU. Sums are fp32, and are rounded
// once, or on Hopper once more when they are added to a bf16 gradient.
// Group g owns rows [offsets[g], offsets[g + 1]), and each offset is a multiple of 16. Groups may be empty.
//
// Aligned bf16 runs on sm90_product.cu where it may, aligned bf16 and fp16 otherwise on portable_product.cu,
// and the rest on plain_product.cu. The CPU uses torch's product for each group (ops/products.cpp).
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

// out[rows of g] = a[rows of g] x b[g], or x b[g]^T. Rows in no group are not written.
struct GroupedProduct {
  Matrix a;  // [S, K]
  Matrix b;  // [G * K, N], or [G * N, K] if transposed
  bool transposed;
  const int32_t* offsets;  // [G + 1]
  int64_t groups;
  Matrix out;  // [S, N]
};
void run(const GroupedProduct& op, const Gpu& gpu);

// out[g] (+)= scale * (seed + a[rows of g]^T x b[rows of g]): a weight's gradient.
struct GroupedOuterProduct {
  Matrix a;                          // [S, M]
  Matrix b;                          // [S, N]
  const int32_t* offsets = nullptr;  // [G + 1], or null for one group of all S rows
  int64_t groups = 1;
  Matrix seed;                   // [G * M, N] fp32, optional
  const float* scale = nullptr;  // one value on the device, optional
  bool accumulate = false;
  Matrix out;  // [G * M, N] in the operands' dtype or fp32
};
void run(const GroupedOuterProduct& op, const Gpu& gpu);

// Whether a single group runs on the Hopper kernel with enough tiles to keep the GPU busy.
bool fills_hopper(const GroupedOuterProduct& op, const Gpu& gpu);

}  // namespace tigon
