// Operands in slabs (kernels/fp8/fp8.h). A tile's part of a slab is one run of bytes, and it is already what
// wgmma reads without a swizzle: blocks of 8 rows of 16 bytes.
#pragma once

#include "kernels/fp8/fp8.h"
#include "kernels/gemm/sm90/pipeline.cuh"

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
        "l"(from), "r"(bytes), "r"(signal), "h"(kBothBlocks)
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

// So many columns of so many slabs in one copy, which is faster than one for each slab. Past an edge are
// zeros.
template <int kCols, int kSlabs>
struct SlabBox {
  // Those columns are too long for one side of a box, so the map cuts slabs into pieces.
  static constexpr int kPieceCols = 16;
  static constexpr int kPieceBytes = kPieceCols * kSlabRows;

  // Of `layers` matrices, with `count` slabs each.
  static CUtensorMap map(const uint8_t* slabs, uint64_t count, uint64_t cols, uint64_t layers = 1) {
    if (count == 0) return {};
    constexpr uint32_t kWords = kPieceBytes / sizeof(uint64_t);
    return encode_map<4>(slabs, CU_TENSOR_MAP_DATA_TYPE_UINT64, {kWords, cols / kPieceCols, count, layers},
                         {kPieceBytes, cols * kSlabRows, cols * kSlabRows * count},
                         {kWords, kCols / kPieceCols, kSlabs, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
  }

  template <bool kToBothBlocks>
  static __device__ __forceinline__ void load(const CUtensorMap& map, TransferBarrier& barrier, char* to,
                                              int col, int slab, int layer = 0) {
    auto* signal = reinterpret_cast<uint64_t*>(&barrier);
    const int piece = static_cast<unsigned>(col) / kPieceCols;
    if constexpr (kToBothBlocks) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, signal, kBothBlocks, kLoadHint, to, 0, piece, slab, layer);
    } else {
      cute::SM90_TMA_LOAD_4D::copy(&map, signal, kLoadHint, to, 0, piece, slab, layer);
    }
  }
};

// A stage's second operand, of which each block of the pair brings half for both.
struct SharedSlabs : SlabBox<kTileN, kStageSlabs / kPairBlocks> {
  static __device__ __forceinline__ void load_half(const CUtensorMap& map, TransferBarrier& barrier,
                                                   Stage& stage, int col, int slab, int layer = 0) {
    const int own = blockIdx.x % kPairBlocks * (kStageSlabs / kPairBlocks);
    load<true>(map, barrier, stage.b[0] + own * kTileN * kSlabRows, col, slab + own, layer);
  }
};

}  // namespace tigon::sm90
