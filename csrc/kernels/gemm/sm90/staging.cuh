// A warp's staging buffer in shared memory: two boxes of 16 rows, through which TMA stores its results and
// loads an epilogue's inputs.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "core/sm90.cuh"

namespace tigon::sm90 {

constexpr int kStripBytes = kWarpRows * kBoxRowBytes;

struct TileCoord {
  int col;
  int row;
  int batch = 0;
  bool accumulate = false;  // whether to add to what this warp has already stored there
  int chunks = 4;           // the most chunks of 64 columns that the tile has
};

inline __device__ void store_box(const CUtensorMap& map, const char* box, TileCoord at, bool accumulate) {
  if (accumulate) {
    cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, box, at.col, at.row, at.batch);
  } else {
    cute::SM90_TMA_STORE_3D::copy(&map, box, at.col, at.row, at.batch);
  }
  cute::tma_store_arrive();
}

class StagingBuffer {
 public:
  __device__ StagingBuffer(char* boxes, TransactionBarrier& full) : boxes_(boxes), full_(full) {}

  __device__ char* box(int index) const { return boxes_ + index * kStripBytes; }

  // These move 16 columns of the warp's strip, as four bf16 pairs for each thread, to and from a box.
  __device__ __forceinline__ void write_fragment(int index, int col, const uint32_t* pairs) const {
    asm volatile(
        "stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(fragment(index, col)),
        "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
        : "memory");
  }
  __device__ __forceinline__ void read_fragment(int index, int col, uint32_t* pairs) const {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(fragment(index, col))
                 : "memory");
  }

  // Stores a box that the warp has just filled, or adds it to global memory if `accumulate` is set.
  __device__ __forceinline__ void store(int index, const CUtensorMap& map, TileCoord at,
                                        bool accumulate = false) {
    cute::tma_store_fence();
    __syncwarp();
    if (WarpTeam::lane() == 0) store_box(map, box(index), at, accumulate);
    next_ = index ^ 1;
  }

  // Calls write(box) on the least recently stored box, and then stores it.
  template <class Write>
  __device__ __forceinline__ void write_and_store(const CUtensorMap& map, TileCoord at, bool accumulate,
                                                  const Write& write) {
    if (WarpTeam::lane() == 0) cute::tma_store_wait<1>();
    __syncwarp();
    write(box(next_));
    store(next_, map, at, accumulate);
  }

  __device__ __forceinline__ void store_packed(const CUtensorMap& map, TileCoord at, const uint32_t* pairs,
                                               bool accumulate = false) {
    write_and_store(map, at, accumulate, [&](char*) {
#pragma unroll
      for (int col = 0; col < kBoxCols; col += 16) write_fragment(next_, col, pairs + col / 4);
    });
  }

  // Starts loading the first kCount boxes, from columns that lie `spacing` apart. Each box must be stored
  // before the next fetch, because the store is what orders the warp's reads before TMA's writes.
  template <int kCount>
  __device__ __forceinline__ void fetch(const CUtensorMap& map, TileCoord at, int spacing) {
    if (WarpTeam::lane() != 0) return;
    cute::tma_store_wait<0>();
    full_.arrive_and_expect_tx(kCount * kStripBytes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) load_box(map, full_, box(i), at.col + i * spacing, at.row, 0);
  }

  // Works like `fetch`, for boxes that the warp has read and will not store.
  template <int kCount>
  __device__ __forceinline__ void refetch(const CUtensorMap& map, TileCoord at, int spacing) {
    cute::tma_store_fence();
    __syncwarp();
    fetch<kCount>(map, at, spacing);
  }

  // Prefetches into L2 the boxes that `fetch` would load.
  template <int kCount>
  static __device__ __forceinline__ void prefetch(const CUtensorMap& map, TileCoord at, int spacing) {
    if (WarpTeam::lane() != 0) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, at.col + i * spacing, at.row, 0);
  }

  __device__ __forceinline__ void wait_for_fetch() {
    full_.wait(phase_);
    phase_ ^= 1;
    __syncwarp();
  }

 private:
  // The volatile xor keeps the compiler from holding every fragment's address in a register of its own.
  __device__ __forceinline__ uint32_t fragment(int index, int col) const {
    uint32_t address = cute::cast_smem_ptr_to_uint(&fragment_address(boxes_, 0));
    asm volatile("xor.b32 %0, %0, %1;" : "+r"(address) : "r"(2 * col));
    return address + index * kStripBytes;
  }

  char* boxes_;
  TransactionBarrier& full_;
  int next_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace tigon::sm90
