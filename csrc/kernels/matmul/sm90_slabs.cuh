// Operands in slabs (kernels/fp8/fp8.h). A tile's part of a slab is one run of bytes, which plain bulk copies
// bring, and it is already what wgmma reads without a swizzle: blocks of 8 rows of 16 bytes.
#pragma once

#include "kernels/fp8/fp8.h"
#include "kernels/matmul/sm90_pipeline.cuh"

namespace tigon::sm90 {

constexpr int kStepSlabs = 2;
constexpr int kStageSlabs = kStageSteps * kStepSlabs;

// What stands for slabs past the end. Stale bytes could be NaN, even if the other operand is zero.
static __device__ uint4 zero_slab[kTileN];

// The columns of a tile, kWidth or fewer, in slabs up to `end`.
template <int kWidth>
struct SlabTile {
  const uint8_t* start;  // of those columns in slab 0
  int slab_bytes;
  int run_bytes;
  int end;

  static __device__ SlabTile of(const uint8_t* slabs, int cols, int first, int room, int end) {
    return {slabs + int64_t{first} * kSlabRows, cols * kSlabRows, max(0, min(room, kWidth)) * kSlabRows, end};
  }

  // If they are shared, each block of the pair brings every other one for both, and `count` is even.
  template <bool kShared>
  __device__ __forceinline__ void load(char* to, TransferBarrier& barrier, int first, int count) const {
    if (run_bytes == 0) return;
    const uint32_t signal = cute::cast_smem_ptr_to_uint(&barrier);
    constexpr int kStride = kShared ? kPairBlocks : 1;
    const int own = kShared ? blockIdx.x % kPairBlocks : 0;
    const uint8_t* next = start + int64_t{first + own} * slab_bytes;
#pragma unroll
    for (int turn = 0; turn < kStageSlabs; turn += kStride, next += kStride * slab_bytes) {
      if (turn >= count) break;
      const int i = turn + own;
      const void* from = next;
      if (first + i >= end) from = zero_slab;
      const uint32_t place = cute::cast_smem_ptr_to_uint(to) + i * kWidth * kSlabRows;
      if constexpr (kShared) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
            " [%0], [%1], %2, [%3], %4;" ::"r"(place),
            "l"(from), "r"(run_bytes), "r"(signal), "h"(uint16_t{0b11})
            : "memory");
      } else {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                place),
            "l"(from), "r"(run_bytes), "r"(signal)
            : "memory");
      }
    }
  }

  // wgmma's description of one step, from the tile's column `first` on.
  static __device__ uint64_t slice(const char* loaded, int first, int step) {
    constexpr uint64_t kNextSlab = uint64_t{kWidth} << 16;
    constexpr uint64_t kNextEightColumns = uint64_t{8} << 32;
    return (kNextEightColumns | kNextSlab | (cute::cast_smem_ptr_to_uint(loaded) & 0x3ffff) / 16) + first +
           step * kStepSlabs * kWidth;
  }
};

// For boxes of kTileM columns of several slabs. One thread cannot start a copy for each slab as fast as the
// tensor cores use them. Coordinates are (2 * column, slab, 0).
inline CUtensorMap slab_map(const uint8_t* slabs, int64_t count, int64_t cols, uint32_t box_slabs) {
  if (count == 0) return {};
  const auto slab_bytes = static_cast<uint64_t>(cols * kSlabRows);
  return encode_map(slabs, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                    {slab_bytes / sizeof(uint64_t), static_cast<uint64_t>(count), 1},
                    {slab_bytes, slab_bytes * count}, {kTileM * kSlabRows / sizeof(uint64_t), box_slabs, 1},
                    CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace tigon::sm90
