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

template <bool kToBothBlocks>
__device__ __forceinline__ void copy_run(char* to, const void* from, int bytes, TransferBarrier& barrier) {
  const uint32_t place = cute::cast_smem_ptr_to_uint(to);
  const uint32_t signal = cute::cast_smem_ptr_to_uint(&barrier);
  if constexpr (kToBothBlocks) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(place),
        "l"(from), "r"(bytes), "r"(signal), "h"(uint16_t{0b11})
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            place),
        "l"(from), "r"(bytes), "r"(signal)
        : "memory");
  }
}

// wgmma's description of one step of a tile that is kWidth wide, from its column `first` on.
template <int kWidth>
__device__ uint64_t slab_slice(const char* loaded, int first, int step) {
  constexpr uint64_t kNextSlab = uint64_t{kWidth} << 16;
  constexpr uint64_t kNextEightColumns = uint64_t{8} << 32;
  return (kNextEightColumns | kNextSlab | (cute::cast_smem_ptr_to_uint(loaded) & 0x3ffff) / 16) + first +
         step * kStepSlabs * kWidth;
}

// For boxes of one stage's slabs, kTileM columns wide. Coordinates are (2 * column, slab, 0).
inline CUtensorMap slab_map(const uint8_t* slabs, int64_t count, int64_t cols) {
  if (count == 0) return {};
  const auto slab_bytes = static_cast<uint64_t>(cols * kSlabRows);
  return encode_map(slabs, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                    {slab_bytes / sizeof(uint64_t), static_cast<uint64_t>(count), 1},
                    {slab_bytes, slab_bytes * count}, {kTileM * kSlabRows / sizeof(uint64_t), kStageSlabs, 1},
                    CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace tigon::sm90
