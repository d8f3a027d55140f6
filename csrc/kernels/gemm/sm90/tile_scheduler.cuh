// A dynamic tile scheduler, which gives each work item in order to the first cluster that is free. Experts'
// loads differ a thousandfold, so with a round-robin schedule most clusters would wait for the slowest.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"

namespace tigon::sm90 {

// Returns a counter that belongs to the GPU's stream. It is 0, and each kernel must leave it at 0. Returns
// null while a CUDA graph is captured, because the graph may be replayed on any stream.
int* tile_counter_of(const Gpu& gpu);

// One thread of the cluster claims each work item, and broadcasts it to the producer threads of both blocks.
class DynamicTileScheduler {
 public:
  // Every broadcast work item fills at least one stage, so the pipeline keeps the producer threads within
  // kStages + 1 items of each other.
  struct SharedSlots {
    static constexpr int kSlots = 2 * kStages;
    uint64_t slots[kSlots];  // each has the round in its high half and the work item in its low half

    // This must be called before the cluster first synchronizes.
    __device__ void clear() {
      if (threadIdx.x < kSlots) slots[threadIdx.x] = 0;
    }
  };

  // `counter` counts the claimed work items and must start at 0. If it is null, the schedule is round-robin.
  __device__ DynamicTileScheduler(SharedSlots& shared, int* counter) : shared_(shared), counter_(counter) {}

  // Returns the next work item. `is_empty` identifies those that would fill no stage, which must be skipped.
  template <class IsEmpty>
  __device__ __forceinline__ int next(const IsEmpty& is_empty) {
    do claim();
    while (claims() && is_empty(claimed_));
    return take_claimed();
  }

  // Starts to claim a work item. The counter returns to 0 with the last of `total` claims.
  __device__ __forceinline__ void claim(unsigned total = 0) {
    if (claims()) claimed_ = static_cast<int>(atomicInc(reinterpret_cast<unsigned*>(counter_), total - 1));
  }

  __device__ __forceinline__ int take_claimed() {
    const uint32_t round = ++round_;
    if (counter_ == nullptr) return ((round - 1) * gridDim.x + blockIdx.x) / kClusterSize;
    const uint32_t slot = cute::cast_smem_ptr_to_uint(shared_.slots + round % SharedSlots::kSlots);
    if (claims()) {
#pragma unroll
      for (int block = 0; block < kClusterSize; ++block) {
        asm volatile(
            "st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(cute::set_block_rank(slot, block)),
            "l"(uint64_t{round} << 32 | static_cast<uint32_t>(claimed_))
            : "memory");
      }
    }
    uint64_t received = 0;
    while (received >> 32 != round)
      asm volatile("ld.relaxed.cluster.shared::cta.u64 %0, [%1];" : "=l"(received) : "r"(slot) : "memory");
    return static_cast<int>(received);
  }

 private:
  __device__ bool claims() const {
    return counter_ != nullptr && threadIdx.x < kWarpSize && blockIdx.x % kClusterSize == 0;
  }

  SharedSlots& shared_;
  int* counter_;
  int claimed_ = 0;
  uint32_t round_ = 0;
};

}  // namespace tigon::sm90
