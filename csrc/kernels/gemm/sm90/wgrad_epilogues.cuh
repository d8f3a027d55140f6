// The fp32 and transposed epilogues, which only wgrad GEMMs need. epilogues.cuh describes the interface.
#pragma once

#include "kernels/gemm/sm90/epilogues.cuh"

namespace tigon::sm90 {

constexpr int kFp32BoxCols = kBoxRowBytes / sizeof(float);

// The registers can hold only half of a second tile in fp32, so `begin` stores the first half.
struct StoreFp32 {
  static constexpr int kBoxes = kTileN / kFp32BoxCols;
  static constexpr int kBoxValues = kAccumulators / kBoxes;
  static constexpr int kPieces = kBoxes / 2;

  const Results& results;
  TileCoord coord;
  float held[kPieces * kBoxValues];

  __device__ __forceinline__ void begin(StagingBuffer& staging, const float (&acc)[kAccumulators],
                                        TileCoord origin) {
    coord = origin;
#pragma unroll
    for (int box = 0; box < kBoxes - kPieces; ++box) store(staging, box, acc + box * kBoxValues);
      // After a plain copy, ptxas would keep these values in the accumulators' registers, and spill.
#pragma unroll
    for (int i = 0; i < kPieces * kBoxValues; ++i)
      held[i] = __fadd_rn(acc[(kBoxes - kPieces) * kBoxValues + i], 0.0F);
  }

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging) {
    store(staging, kBoxes - kPieces + kPiece, held + kPiece * kBoxValues);
  }

  __device__ __forceinline__ void store(StagingBuffer& staging, int index, const float* values) const {
    const int lane = WarpTeam::lane();
    const TileCoord at{coord.col + index * kFp32BoxCols, coord.row, coord.batch};
    if (at.col >= results.width) return;
    staging.write_and_store(results.out, at, results.accumulates || coord.accumulate, [&](char* box) {
#pragma unroll
      for (int i = 0; i < kBoxValues / 2; ++i) {
        char* to = swizzled(box, lane / 4 + i % 2 * 8, (i / 2 * 8 + lane % 4 * 2) * 4);
        *reinterpret_cast<float2*>(to) = {values[2 * i], values[2 * i + 1]};
      }
    });
  }
};

// A transposed strip is too narrow for TMA, so the warpgroup pools its staging buffers into two square boxes.
// Every thread calls write(boxes), and then one thread calls store(boxes).
template <int kPendingStores, class Write, class Store>
__device__ __forceinline__ void store_as_warpgroup(const StagingBuffer& staging, const Write& write,
                                                   const Store& store) {
  const auto sync_warpgroup = [] {
    asm volatile("bar.sync %0, 128;" ::"r"(threadIdx.x / kWarpgroup) : "memory");
  };
  char* boxes = staging.box(0) - threadIdx.x % kWarpgroup / kWarpSize * 2 * kStripBytes;
  if (threadIdx.x % kWarpgroup == 0) cute::tma_store_wait<kPendingStores>();
  sync_warpgroup();
  write(boxes);
  cute::tma_store_fence();
  sync_warpgroup();
  if (threadIdx.x % kWarpgroup == 0) store(boxes);
}

struct StoreTransposed : Store {
  int next = 0;

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging) {
    if (!has(kPiece)) return;
    const int lane = WarpTeam::lane();
    const int byte = (coord.row % kBox + lane / 8 % 2 * 8) * 2;
    store_as_warpgroup<1>(
        staging,
        [&](char* boxes) {
#pragma unroll
          for (int col = 0; col < kBox; col += 16) {
            const uint32_t* from = pairs + kPiece * kPairs + col / 4;
            char* to = swizzled(boxes + next, col + lane / 16 * 8 + lane % 8, byte);
            cute::SM90_U16x8_STSM_T::copy(from[0], from[1], from[2], from[3],
                                          *reinterpret_cast<cute::uint128_t*>(to));
          }
        },
        [&](char* boxes) {
          store_box(results.out, boxes + next, {coord.row, at(kPiece).col, coord.batch}, results.accumulates);
        });
    next ^= kBoxBytes;
  }
};

// This epilogue stores the whole tile in `begin`.
struct StoreFp32Transposed {
  static constexpr int kPieces = 0;
  const Results& results;

  __device__ __forceinline__ void begin(StagingBuffer& staging, const float (&acc)[kAccumulators],
                                        TileCoord origin) {
    const int lane = WarpTeam::lane();
    const int row = origin.row % kBox + lane / 4;
#pragma unroll
    for (int col = 0; col < kTileN; col += kBox) {
      if (origin.col + col >= results.width) continue;
      store_as_warpgroup<0>(
          staging,
          [&](char* boxes) {
#pragma unroll
            for (int i = 0; i < kBox / 2; ++i) {
              char* to = swizzled(boxes + row / kFp32BoxCols * kBoxBytes, i / 4 * 8 + lane % 4 * 2 + i % 2,
                                  (row % kFp32BoxCols + i / 2 % 2 * 8) * 4);
              *reinterpret_cast<float*>(to) = acc[col / 2 + i];
            }
          },
          [&](char* boxes) {
            for (int half = 0; half < 2; ++half) {
              store_box(results.out, boxes + half * kBoxBytes,
                        {origin.row + half * kFp32BoxCols, origin.col + col, origin.batch},
                        results.accumulates);
            }
          });
    }
  }
};

}  // namespace tigon::sm90
