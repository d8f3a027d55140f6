// Hands out a product's tiles in order, each to the pair of blocks that is free first. Experts' loads differ
// a thousandfold, so with tiles dealt out in turn, most pairs would wait for the unluckiest.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"

namespace tigon::sm90 {

// One thread of the pair draws each ticket, and posts it in both blocks for all their senders.
class Tickets {
 public:
  // Every posted ticket leads to a stage, so the pipeline keeps senders within kStages + 1 of each other.
  struct Board {
    static constexpr int kSlots = 2 * kStages;
    uint64_t slots[kSlots];  // each a round above a ticket

    // Before the pair first meets.
    __device__ void clear() {
      if (threadIdx.x < kSlots) slots[threadIdx.x] = 0;
    }
  };

  // Without a count of those `drawn`, which starts at 0, it deals in turn.
  __device__ Tickets(Board& board, int* drawn) : board_(board), drawn_(drawn) {}

  // `is_empty` names the tickets for which nothing would be sent.
  template <class IsEmpty>
  __device__ __forceinline__ int next(const IsEmpty& is_empty) {
    const uint32_t round = ++round_;
    if (drawn_ == nullptr) return ((round - 1) * gridDim.x + blockIdx.x) / kPairBlocks;
    const uint32_t slot = cute::cast_smem_ptr_to_uint(board_.slots + round % Board::kSlots);
    if (threadIdx.x == 0 && blockIdx.x % kPairBlocks == 0) {
      int ticket = atomicAdd(drawn_, 1);
      while (is_empty(ticket)) ticket = atomicAdd(drawn_, 1);
#pragma unroll
      for (int block = 0; block < kPairBlocks; ++block) {
        asm volatile(
            "st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(cute::set_block_rank(slot, block)),
            "l"(uint64_t{round} << 32 | static_cast<uint32_t>(ticket))
            : "memory");
      }
    }
    uint64_t posted = 0;
    while (posted >> 32 != round)
      asm volatile("ld.relaxed.cluster.shared::cta.u64 %0, [%1];" : "=l"(posted) : "r"(slot) : "memory");
    return static_cast<int>(posted);
  }

 private:
  Board& board_;
  int* drawn_;
  uint32_t round_ = 0;
};

}  // namespace tigon::sm90
