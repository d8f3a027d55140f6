// The dynamic tile schedulers, which give each work item in order to the first cluster that asks. With fixed
// shares, a GEMM would wait for the cluster with the heaviest experts. And if another kernel held an SM, as
// NCCL's do, one cluster could not start its share until the others had finished theirs.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"

namespace tigon::sm90 {

// Both counts are 0 between kernels.
struct TileCounters {
  unsigned claimed_items;
  unsigned finished_clusters;
};

// How one launch shares out its work items.
struct TileSchedule {
  TileCounters* counters;  // If this is null, the schedule is round-robin.
  int certain_clusters;    // This many clusters start at once, even if the whole SM margin is held.
  int clusters;

  static TileSchedule dynamic(const Gpu& gpu);

  static TileSchedule round_robin(const Gpu& gpu) {
    return {nullptr, gpu.multiprocessors / kClusterSize, gpu.multiprocessors / kClusterSize};
  }

  Grid grid() const {
    return {dim3(clusters * kClusterSize), kGemmThreads, sizeof(SharedStorage), kClusterSize,
            /*programmatic_launch=*/true};
  }
};

// One thread of the cluster claims each work item, and broadcasts it to the producer threads of both blocks.
class DynamicTileScheduler {
 public:
  // One producer thread of each block must be the leader.
  __device__ DynamicTileScheduler(const TileSchedule& schedule, bool is_leader)
      : schedule_(schedule),
        claims_(is_leader && schedule.counters != nullptr && blockIdx.x % kClusterSize == 0) {}

  // Returns the next work item. `is_empty` identifies those that would fill no stage, which must be skipped.
  template <class IsEmpty>
  __device__ __forceinline__ int next(const IsEmpty& is_empty) {
    do claim();
    while (claims_ && is_empty(claimed_));
    return take_claimed();
  }

  // Starts to claim a work item, and does not wait for it.
  __device__ __forceinline__ void claim() {
    if (claims_) claimed_ = static_cast<int>(atomicAdd(&schedule_.counters->claimed_items, 1));
  }

  __device__ __forceinline__ int take_claimed() {
    const uint32_t round = ++round_;
    if (schedule_.counters == nullptr) return ((round - 1) * gridDim.x + blockIdx.x) / kClusterSize;
    const uint32_t slot = cute::cast_smem_ptr_to_uint(shared_storage().work_items + round % kWorkItemSlots);
    if (claims_) {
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

  // This must follow the cluster's last claim. The last cluster to call it resets the counters.
  __device__ __forceinline__ void finish() const {
    if (!claims_) return;
    TileCounters& counters = *schedule_.counters;
    const unsigned others = schedule_.clusters - 1;
    __threadfence();
    if (atomicInc(&counters.finished_clusters, others) == others) atomicExch(&counters.claimed_items, 0);
  }

 protected:
  const TileSchedule& schedule_;

 private:
  bool claims_;
  int claimed_ = 0;
  uint32_t round_ = 0;
};

// For producers that look up their next tile while they load the current one. Each item is claimed one call
// before it is returned, so no call waits for the counter.
//
// A cluster that starts early would so claim several items before a late one had its first. Therefore the
// clusters that are certain to start are assigned their first two. The second round runs backwards, in case
// items are sorted by size.
class LookaheadTileScheduler : DynamicTileScheduler {
 public:
  __device__ LookaheadTileScheduler(const TileSchedule& schedule, bool is_leader)
      : DynamicTileScheduler(schedule, is_leader),
        assigned_left_(schedule.counters != nullptr && cluster() < schedule.certain_clusters ? 2 : 0) {
    if (assigned_left_ == 0) claim();
  }

  // Each call returns a larger item than the one before.
  __device__ __forceinline__ int next() {
    const int assigned = schedule_.counters != nullptr ? 2 * schedule_.certain_clusters : 0;
    int item = assigned_left_ == 2 ? cluster() : assigned - 1 - cluster();
    if (assigned_left_ == 0) {
      item = assigned + take_claimed();
    } else {
      --assigned_left_;
    }
    if (assigned_left_ == 0) claim();
    return item;
  }

  using DynamicTileScheduler::finish;

 private:
  static __device__ int cluster() { return static_cast<int>(blockIdx.x) / kClusterSize; }

  int assigned_left_;
};

}  // namespace tigon::sm90
