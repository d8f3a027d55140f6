// Warp-level MMAs on operands that are loaded straight from global memory, for sm_80 and later.
//
// Lane 4g + t holds rows g and g + 8 of the [16, 16] A operand, column g of the [16, 8] B operand, and
// columns 2t and 2t + 1 of both rows of the accumulator. K can be permuted freely if both operands agree. So
// in a step of 32 along K, each lane takes elements [8t, 8t + 8) of both, which makes its loads 16 bytes wide
// and needs no staging in shared memory.
#pragma once

#include "core/dtype.h"
#include "core/launch.cuh"

namespace tigon {

constexpr int kWarpStepK = 32;

using MmaAccumulator = float[4];  // (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)

inline __device__ int lane_row() { return WarpTeam::lane() / 4; }
inline __device__ int lane_in_quad() { return WarpTeam::lane() % 4; }

// `a` is (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), and `b` is (2t, g), (2t + 8, g), as bf16 pairs.
inline __device__ void mma_m16n8k16(MmaAccumulator& acc, const uint4& a, const uint2& b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Accumulates one step of 32 along K. `upper` and `lower` are the lane's eight elements of rows g and g + 8
// of A, and `column` is those of column g of B.
inline __device__ void mma_warp_step(MmaAccumulator& acc, const uint4& upper, const uint4& lower,
                                     const uint4& column) {
  mma_m16n8k16(acc, {upper.x, lower.x, upper.y, lower.y}, {column.x, column.y});
  mma_m16n8k16(acc, {upper.z, lower.z, upper.w, lower.w}, {column.z, column.w});
}

// Loads data that is read only once, and so should not evict anything from L1.
inline __device__ uint4 load_bf16x8_streaming(const BFloat16* address) {
  uint4 vector;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "l"(address));
  return vector;
}

inline __device__ uint4 load_bf16x8(const BFloat16* address) {
  return __ldg(reinterpret_cast<const uint4*>(address));
}

inline __device__ uint32_t transpose_8x8(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace tigon
