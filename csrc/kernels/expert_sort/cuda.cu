// The sort is a counting sort in two launches, with a block for each chunk of pairs. The first counts each
// chunk. In the second, every block scans all the counts for itself, and then places its pairs in order.
#include <cub/block/block_scan.cuh>

#include "core/launch.cuh"
#include "kernels/expert_sort/expert_sort.h"

namespace tigon {
namespace {

constexpr int kThreads = kMaxLocalExperts;
constexpr int kWarps = kThreads / kWarpSize;

// A chunk is `rounds` rounds of one pair for each thread.
__device__ int64_t pair_in_round(int round, int rounds) {
  return (int64_t{blockIdx.x} * rounds + round) * kThreads + threadIdx.x;
}

__global__ void __launch_bounds__(kThreads) count_expert_tokens(SortByExpert op, int rounds) {
  __shared__ int32_t counts[kThreads];
  counts[threadIdx.x] = 0;
  wait_for_previous_kernel();
  __syncthreads();
  for (int round = 0; round < rounds; ++round) {
    if (const int expert = op.local_expert(pair_in_round(round, rounds)); expert >= 0)
      atomicAdd(&counts[expert], 1);
  }
  for (int64_t slot = global_thread(); slot < slots_for(op.pairs, op.experts); slot += gridDim.x * kThreads)
    op.pair_of_slot[slot] = op.token_of_slot[slot] = -1;
  __syncthreads();
  if (threadIdx.x < op.experts) op.scratch[blockIdx.x * op.experts + threadIdx.x] = counts[threadIdx.x];
}

// Returns the first slot in this block's chunk of the expert with the thread's index. The first block also
// writes the offsets and the order of the experts.
__device__ int32_t scan_counts(const SortByExpert& op) {
  using Scan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ int32_t totals[kThreads];
  __shared__ int32_t earlier[kThreads];  // the counts of the chunks before this one
  const int experts = static_cast<int>(op.experts);
  const int expert = threadIdx.x % experts;
  const int threads_per_expert = kThreads / experts;
  totals[threadIdx.x] = earlier[threadIdx.x] = 0;
  __syncthreads();
  if (threadIdx.x < threads_per_expert * experts) {
    int32_t total = 0;
    int32_t before = 0;
#pragma unroll 8
    for (int chunk = threadIdx.x / experts; chunk < gridDim.x; chunk += threads_per_expert) {
      const int32_t count = op.scratch[chunk * experts + expert];
      total += count;
      before += chunk < blockIdx.x ? count : 0;
    }
    atomicAdd(&totals[expert], total);
    atomicAdd(&earlier[expert], before);
  }
  __syncthreads();
  const auto size = static_cast<int32_t>(round_up(totals[threadIdx.x], kGroupAlignment));
  totals[threadIdx.x] = size;
  int32_t offset = 0;
  Scan(storage).ExclusiveSum(size, offset);
  __syncthreads();
  if (blockIdx.x == 0 && threadIdx.x < experts) {
    if (expert == 0) op.offsets[0] = 0;
    op.offsets[expert + 1] = offset + size;
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < experts; ++other) rank += totals[other] + (other < expert) > size;
    op.by_size[rank] = expert;
  }
  return offset + earlier[threadIdx.x];
}

__global__ void __launch_bounds__(kThreads) assign_expert_slots(SortByExpert op, int rounds) {
  __shared__ int32_t first_slots[kThreads];
  extern __shared__ uint16_t warp_counts[];  // [kWarps, E], which is scanned in place over the warps
  wait_for_previous_kernel();
  const int experts = static_cast<int>(op.experts);
  uint16_t* own_counts = warp_counts + threadIdx.x / kWarpSize * experts;
  int32_t next_slot = scan_counts(op);
  for (int round = 0; round < rounds; ++round) {
    const int64_t pair = pair_in_round(round, rounds);
    const int expert = op.local_expert(pair);
    for (int e = WarpTeam::lane(); e < experts; e += kWarpSize) own_counts[e] = 0;
    __syncwarp();
    const unsigned same_expert = __match_any_sync(kAllLanes, expert);
    const int lanes_before = __popc(same_expert & ((1U << WarpTeam::lane()) - 1));
    if (expert >= 0 && lanes_before == 0) own_counts[expert] = __popc(same_expert);
    __syncthreads();
    if (threadIdx.x < experts) {
      int count = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        uint16_t& entry = warp_counts[warp * experts + threadIdx.x];
        const int own = entry;
        entry = count;
        count += own;
      }
      first_slots[threadIdx.x] = next_slot;
      next_slot += count;
    }
    __syncthreads();
    if (pair < op.pairs)
      op.place(pair, expert < 0 ? -1 : first_slots[expert] + own_counts[expert] + lanes_before);
    __syncwarp();
  }
}

}  // namespace

void run(const SortByExpert& op, const Gpu& gpu) {
  const int64_t all_rounds = larger<int64_t>(1, ceil_div(op.pairs, kThreads));
  const auto rounds = static_cast<int>(ceil_div(all_rounds, kMaxSortChunks));
  const dim3 chunks(ceil_div(all_rounds, rounds));
  launch(gpu, count_expert_tokens, {.blocks = chunks, .threads = kThreads, .programmatic_launch = true}, op,
         rounds);
  launch(gpu, assign_expert_slots,
         {.blocks = chunks,
          .threads = kThreads,
          .shared_bytes = kWarps * op.experts * int64_t{sizeof(uint16_t)},
          .programmatic_launch = true},
         op, rounds);
}

}  // namespace tigon
