// The sort is a counting sort: a block counts each chunk of pairs, one block scans the counts, and a warp
// places each chunk's pairs in order.
#include <cub/block/block_scan.cuh>

#include "core/launch.cuh"
#include "kernels/expert_sort/expert_sort.h"

namespace tigon {
namespace {

__global__ void __launch_bounds__(kSortChunk) count_expert_tokens(SortByExpert op) {
  __shared__ int32_t counts[kMaxLocalExperts];
  for (int e = threadIdx.x; e < op.experts; e += blockDim.x) counts[e] = 0;
  __syncthreads();
  if (const int expert = op.local_expert(global_thread()); expert >= 0) atomicAdd(&counts[expert], 1);
  __syncthreads();
  for (int e = threadIdx.x; e < op.experts; e += blockDim.x)
    op.scratch[blockIdx.x * op.experts + e] = counts[e];
}

__global__ void __launch_bounds__(kMaxLocalExperts) scan_expert_counts(SortByExpert op, int64_t chunks) {
  constexpr int kInFlight = 16;
  using Scan = cub::BlockScan<int32_t, kMaxLocalExperts>;
  __shared__ Scan::TempStorage storage;
  const int expert = threadIdx.x;
  int32_t total = 0;
  for (int64_t first = 0; expert < op.experts && first < chunks; first += kInFlight) {
    int32_t counts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      counts[i] = first + i < chunks ? op.scratch[(first + i) * op.experts + expert] : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < chunks) op.scratch[(first + i) * op.experts + expert] = total;
      total += counts[i];
    }
  }
  __shared__ int32_t sizes[kMaxLocalExperts];
  const auto size = static_cast<int32_t>(round_up(total, kGroupAlignment));
  sizes[expert] = size;
  int32_t end = 0;
  Scan(storage).InclusiveSum(size, end);
  __syncthreads();
  if (expert == 0) op.offsets[0] = 0;
  if (expert >= op.experts) return;
  op.offsets[expert + 1] = end;
  int rank = 0;
  for (int other = 0; other < op.experts; ++other) rank += sizes[other] + (other < expert) > size;
  op.by_size[rank] = expert;
}

__global__ void __launch_bounds__(kWarpSize) assign_expert_slots(SortByExpert op) {
  __shared__ int32_t next[kMaxLocalExperts];
  for (int e = threadIdx.x; e < op.experts; e += kWarpSize)
    next[e] = op.offsets[e] + op.scratch[blockIdx.x * op.experts + e];
  for (int offset = threadIdx.x; offset < kSortChunk; offset += kWarpSize) {
    const int64_t pair = blockIdx.x * kSortChunk + offset;
    const int expert = op.local_expert(pair);
    const unsigned same_expert = __match_any_sync(kAllLanes, expert);
    const int lanes_before = __popc(same_expert & ((1U << threadIdx.x) - 1));
    __syncwarp();
    if (pair < op.pairs) op.place(pair, expert < 0 ? -1 : next[expert] + lanes_before);
    __syncwarp();
    if (expert >= 0 && lanes_before == 0) next[expert] += __popc(same_expert);
  }
}

}  // namespace

void run(const SortByExpert& op, const Gpu& gpu) {
  const int64_t chunks = ceil_div(op.pairs, kSortChunk);
  for (int32_t* slots : {op.pair_of_slot, op.token_of_slot}) {
    check(cudaMemsetAsync(slots, 0xff, slots_for(op.pairs, op.experts) * sizeof(int32_t), stream_of(gpu)));
  }
  launch(gpu, count_expert_tokens, {dim3(chunks), kSortChunk}, op);
  launch(gpu, scan_expert_counts, {1, kMaxLocalExperts}, op, chunks);
  launch(gpu, assign_expert_slots, {dim3(chunks), kWarpSize}, op);
}

}  // namespace tigon
