// Loads of columnwise FP8 operands (kernels/fp8/fp8.h). The columns that a GEMM tile needs from an FP8 tile
// are contiguous bytes, and they are already in wgmma's unswizzled layout: core matrices of 8 rows of 16
// bytes.
#pragma once

#include "kernels/fp8/fp8.h"
#include "kernels/gemm/sm90/pipeline.cuh"

namespace tigon::sm90 {

constexpr int kFp8TilesPerStep = 2;
constexpr int kFp8TilesPerStage = kStageSteps * kFp8TilesPerStep;

// These zeros are loaded in place of FP8 tiles past the end. Stale bytes could be NaN, which even a zero in
// the other operand would not cancel.
static __device__ uint4 zero_fp8_tile[kTileN];

template <bool kMulticast>
__device__ __forceinline__ void bulk_copy_columnwise(char* destination, const void* source, int bytes,
                                                     TransactionBarrier& barrier) {
  const uint32_t destination_address = cute::cast_smem_ptr_to_uint(destination);
  const uint32_t mbarrier = cute::cast_smem_ptr_to_uint(&barrier);
  if constexpr (kMulticast) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(destination_address),
        "l"(source), "r"(bytes), "r"(mbarrier), "h"(kClusterMask)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            destination_address),
        "l"(source), "r"(bytes), "r"(mbarrier)
        : "memory");
  }
}

// Returns wgmma's shared memory descriptor for one K step of an operand that is kWidth wide, starting at its
// column `first_col`.
template <int kWidth>
__device__ uint64_t columnwise_descriptor(const char* smem, int first_col, int step) {
  constexpr uint64_t kFp8TileStride = uint64_t{kWidth} << 16;
  constexpr uint64_t kEightColumnStride = uint64_t{8} << 32;
  return (kEightColumnStride | kFp8TileStride | (cute::cast_smem_ptr_to_uint(smem) & 0x3ffff) / 16) +
         first_col + step * kFp8TilesPerStep * kWidth;
}

// A TMA box of kCols columns of kFp8Tiles FP8 tiles. One such copy is faster than a copy for each FP8 tile.
// Elements that are out of bounds load as zeros.
template <int kCols, int kFp8Tiles>
struct ColumnwiseBox {
  // The columns' bytes exceed the limit on one dimension of a box, so the tensor map cuts each FP8 tile into
  // pieces.
  static constexpr int kPieceCols = 16;
  static constexpr int kPieceBytes = kPieceCols * kFp8TileRows;

  // Returns the tensor map of so many `matrices`, each of `count` FP8 tiles.
  static CUtensorMap map(const uint8_t* columnwise, uint64_t count, uint64_t cols, uint64_t matrices = 1) {
    if (count == 0) return {};
    constexpr uint32_t kWords = kPieceBytes / sizeof(uint64_t);
    return encode_map<4>(columnwise, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                         {kWords, cols / kPieceCols, count, matrices},
                         {kPieceBytes, cols * kFp8TileRows, cols * kFp8TileRows * count},
                         {kWords, kCols / kPieceCols, kFp8Tiles, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
  }

  template <bool kMulticast>
  static __device__ __forceinline__ void load(const CUtensorMap& map, TransactionBarrier& barrier,
                                              char* destination, int col, int fp8_tile, int matrix = 0) {
    auto* mbarrier = reinterpret_cast<uint64_t*>(&barrier);
    const int piece = static_cast<unsigned>(col) / kPieceCols;
    if constexpr (kMulticast) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, mbarrier, kClusterMask, kLoadHint, destination, 0, piece,
                                             fp8_tile, matrix);
    } else {
      cute::SM90_TMA_LOAD_4D::copy(&map, mbarrier, kLoadHint, destination, 0, piece, fp8_tile, matrix);
    }
  }
};

// A stage's B operand. Each block of the cluster loads half of it, and multicasts that to both.
struct MulticastColumnwiseBox : ColumnwiseBox<kTileN, kFp8TilesPerStage / kClusterSize> {
  static __device__ __forceinline__ void load_half(const CUtensorMap& map, TransactionBarrier& barrier,
                                                   Stage& stage, int col, int fp8_tile, int matrix = 0) {
    const int half_offset = blockIdx.x % kClusterSize * (kFp8TilesPerStage / kClusterSize);
    load<true>(map, barrier, stage.b[0] + half_offset * kTileN * kFp8TileRows, col, fp8_tile + half_offset,
               matrix);
  }
};

}  // namespace tigon::sm90
