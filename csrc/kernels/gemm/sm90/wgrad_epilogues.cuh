// The epilogues that only weights' gradients need: fp32, and transposed. See sm90_epilogues.cuh.
#pragma once

#include "kernels/gemm/sm90/epilogues.cuh"

namespace tigon::sm90 {

// There are no registers to hold fp32 sums in, so these two store them at once.
struct Immediate {
  static constexpr int kPieces = 0;
  const Results& results;

  template <int kPiece>
  __device__ void run(Outbox&) {}
};

constexpr int kWideCols = kBoxRowBytes / sizeof(float);

struct StoreWide : Immediate {
  __device__ __forceinline__ void hold(Outbox& outbox, const float (&sums)[kSums], Corner place) {
    const int lane = WarpTeam::lane();
#pragma unroll
    for (int col = 0; col < kTileN; col += kWideCols) {
      if (place.col + col >= results.width) continue;
      const float* s = sums + col / 2;
      outbox.send(results.out, {place.col + col, place.row, place.layer}, results.accumulates || place.adds,
                  [&](char* box) {
#pragma unroll
                    for (int i = 0; i < kWideCols / 4; ++i) {
                      char* to = swizzled(box, lane / 4 + i % 2 * 8, (i / 2 * 8 + lane % 4 * 2) * 4);
                      *reinterpret_cast<float2*>(to) = {s[2 * i], s[2 * i + 1]};
                    }
                  });
    }
  }
};

// Transposed, a warp's strip is too narrow for the copy engine, so the warpgroup pools its boxes into two
// square ones. It calls write(the first), then one thread calls store(the first).
template <int kStillReading, class Write, class Store>
__device__ __forceinline__ void send_together(const Outbox& outbox, const Write& write, const Store& store) {
  const auto meet = [] { asm volatile("bar.sync %0, 128;" ::"r"(threadIdx.x / kWarpgroup) : "memory"); };
  char* boxes = outbox.box(0) - threadIdx.x % kWarpgroup / kWarpSize * 2 * kStripBytes;
  if (threadIdx.x % kWarpgroup == 0) cute::tma_store_wait<kStillReading>();
  meet();
  write(boxes);
  cute::tma_store_fence();
  meet();
  if (threadIdx.x % kWarpgroup == 0) store(boxes);
}

struct StoreTransposed : Store {
  int next = 0;

  template <int kPiece>
  __device__ __forceinline__ void run(Outbox& outbox) {
    if (!has(kPiece)) return;
    const int lane = WarpTeam::lane();
    const int byte = (corner.row % kBox + lane / 8 % 2 * 8) * 2;
    send_together<1>(
        outbox,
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
          store_box(results.out, boxes + next, {corner.row, at(kPiece).col, corner.layer},
                    results.accumulates);
        });
    next ^= kBoxBytes;
  }
};

struct StoreWideTransposed : Immediate {
  __device__ __forceinline__ void hold(Outbox& outbox, const float (&sums)[kSums], Corner place) {
    const int lane = WarpTeam::lane();
    const int row = place.row % kBox + lane / 4;
#pragma unroll
    for (int col = 0; col < kTileN; col += kBox) {
      if (place.col + col >= results.width) continue;
      send_together<0>(
          outbox,
          [&](char* boxes) {
#pragma unroll
            for (int i = 0; i < kBox / 2; ++i) {
              char* to = swizzled(boxes + row / kWideCols * kBoxBytes, i / 4 * 8 + lane % 4 * 2 + i % 2,
                                  (row % kWideCols + i / 2 % 2 * 8) * 4);
              *reinterpret_cast<float*>(to) = sums[col / 2 + i];
            }
          },
          [&](char* boxes) {
            for (int half = 0; half < 2; ++half) {
              store_box(results.out, boxes + half * kBoxBytes,
                        {place.row + half * kWideCols, place.col + col, place.layer}, results.accumulates);
            }
          });
    }
  }
};

}  // namespace tigon::sm90
