// A warp's two boxes of 16 rows, through which it writes its results and reads what an epilogue needs.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "core/sm90.cuh"

namespace tigon::sm90 {

constexpr int kStripBytes = kWarpRows * kBoxRowBytes;

struct Corner {
  int col;
  int row;
  int layer = 0;
  bool adds = false;  // to what this warp has stored there before
};

inline __device__ void store_box(const CUtensorMap& map, const char* box, Corner at, bool adds) {
  if (adds) {
    cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, box, at.col, at.row, at.layer);
  } else {
    cute::SM90_TMA_STORE_3D::copy(&map, box, at.col, at.row, at.layer);
  }
  cute::tma_store_arrive();
}

class Outbox {
 public:
  __device__ Outbox(char* boxes, TransferBarrier& arrived) : boxes_(boxes), arrived_(arrived) {}

  __device__ char* box(int index) const { return boxes_ + index * kStripBytes; }

  // Stores a box that the warp has just filled, or adds it.
  __device__ __forceinline__ void store(int index, const CUtensorMap& map, Corner at, bool adds = false) {
    cute::tma_store_fence();
    __syncwarp();
    if (WarpTeam::lane() == 0) store_box(map, box(index), at, adds);
    next_ = index ^ 1;
  }

  // Calls write(box) on the box that was stored longer ago, and stores it.
  template <class Write>
  __device__ __forceinline__ void send(const CUtensorMap& map, Corner at, bool adds, const Write& write) {
    if (WarpTeam::lane() == 0) cute::tma_store_wait<1>();
    __syncwarp();
    write(box(next_));
    store(next_, map, at, adds);
  }

  __device__ __forceinline__ void send_pairs(const CUtensorMap& map, Corner at, const uint32_t* pairs,
                                             bool adds = false) {
    send(map, at, adds, [&](char* box) {
#pragma unroll
      for (int col = 0; col < kBoxCols; col += 16) store_piece(box, col, pairs + col / 4);
    });
  }

  // Starts loading the first kCount boxes, from columns that lie `spacing` apart. Each must be stored before
  // the next fetch, since that is what orders the warp's reads before the copy engine's writes.
  template <int kCount>
  __device__ __forceinline__ void fetch(const CUtensorMap& map, Corner at, int spacing) {
    if (WarpTeam::lane() != 0) return;
    cute::tma_store_wait<0>();
    arrived_.arrive_and_expect_tx(kCount * kStripBytes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) load_box(map, arrived_, box(i), at.col + i * spacing, at.row, 0);
  }

  // Starts them on their way to L2.
  template <int kCount>
  static __device__ __forceinline__ void prefetch(const CUtensorMap& map, Corner at, int spacing) {
    if (WarpTeam::lane() != 0) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, at.col + i * spacing, at.row, 0);
  }

  __device__ __forceinline__ void await() {
    arrived_.wait(phase_);
    phase_ ^= 1;
    __syncwarp();
  }

 private:
  char* boxes_;
  TransferBarrier& arrived_;
  int next_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace tigon::sm90
