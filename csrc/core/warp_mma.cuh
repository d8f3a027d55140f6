// Tensor-core products on operands that a warp loads straight from global memory, for sm_80 and later.
//
// Lane 4g + t holds rows g and g + 8 of a [16, 16] operand, column g of a [16, 8] one, and columns 2t and
// 2t + 1 of both rows of the sums. A sum does not care for the order of its terms, so if each lane takes
// elements [8t, 8t + 8) of a depth of 32 from both operands, its loads are 16 bytes wide and nothing is
// staged.
#pragma once

#include "core/dtype.h"
#include "core/launch.cuh"

namespace tigon {

constexpr int kRunDepth = 32;

using TileSums = float[4];  // (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)

inline __device__ int lane_row() { return WarpTeam::lane() / 4; }
inline __device__ int lane_part() { return WarpTeam::lane() % 4; }

// `a` is (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), and `b` is (2t, g), (2t + 8, g), as bf16 pairs.
inline __device__ void mma_tile(TileSums& sums, const uint4& a, const uint2& b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// The lane's runs of eight from rows g and g + 8, and from column g.
inline __device__ void add_runs(TileSums& sums, const uint4& upper, const uint4& lower, const uint4& column) {
  mma_tile(sums, {upper.x, lower.x, upper.y, lower.y}, {column.x, column.y});
  mma_tile(sums, {upper.z, lower.z, upper.w, lower.w}, {column.z, column.w});
}

// For what is read once, and so should not push anything out of L1.
inline __device__ uint4 load_once(const BFloat16* address) {
  uint4 run;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(run.x), "=r"(run.y), "=r"(run.z), "=r"(run.w)
               : "l"(address));
  return run;
}

inline __device__ uint4 load_run(const BFloat16* address) {
  return __ldg(reinterpret_cast<const uint4*>(address));
}

}  // namespace tigon
