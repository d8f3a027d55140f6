// A counting sort: count each chunk of pairs, scan the counts, and let one warp place each chunk in order.
#include <cub/block/block_scan.cuh>

#include "core/launch.cuh"
#include "kernels/dispatch/dispatch.h"

namespace tigon {
namespace {

__global__ void __launch_bounds__(kDispatchChunk) count_pairs(Dispatch op) {
  __shared__ int32_t counts[kMaxLocalExperts];
  for (int e = threadIdx.x; e < op.experts; e += blockDim.x) counts[e] = 0;
  __syncthreads();
  if (const int expert = op.local_expert(global_thread()); expert >= 0) atomicAdd(&counts[expert], 1);
  __syncthreads();
  for (int e = threadIdx.x; e < op.experts; e += blockDim.x)
    op.scratch[blockIdx.x * op.experts + e] = counts[e];
}

__global__ void __launch_bounds__(kMaxLocalExperts) scan_counts(Dispatch op, int64_t chunks) {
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

__global__ void __launch_bounds__(kWarpSize) place_pairs(Dispatch op) {
  __shared__ int32_t next[kMaxLocalExperts];
  for (int e = threadIdx.x; e < op.experts; e += kWarpSize)
    next[e] = op.offsets[e] + op.scratch[blockIdx.x * op.experts + e];
  for (int offset = threadIdx.x; offset < kDispatchChunk; offset += kWarpSize) {
    const int64_t pair = blockIdx.x * kDispatchChunk + offset;
    const int expert = op.local_expert(pair);
    const unsigned peers = __match_any_sync(kAllLanes, expert);
    const int ahead = __popc(peers & ((1U << threadIdx.x) - 1));
    __syncwarp();
    if (pair < op.pairs) op.place(pair, expert < 0 ? -1 : next[expert] + ahead);
    __syncwarp();
    if (expert >= 0 && ahead == 0) next[expert] += __popc(peers);
  }
}

}  // namespace

void run(const Dispatch& op, const Gpu& gpu) {
  const int64_t chunks = ceil_div(op.pairs, kDispatchChunk);
  for (int32_t* slots : {op.pair_of_slot, op.token_of_slot}) {
    check(cudaMemsetAsync(slots, 0xff, slots_for(op.pairs, op.experts) * sizeof(int32_t), stream_of(gpu)));
  }
  launch(gpu, count_pairs, {dim3(chunks), kDispatchChunk}, op);
  launch(gpu, scan_counts, {1, kMaxLocalExperts}, op, chunks);
  launch(gpu, place_pairs, {dim3(chunks), kWarpSize}, op);
}

}  // namespace tigon
