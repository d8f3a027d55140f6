#include <climits>

#include "core/error.h"
#include "kernels/attention/sm90/schedule.cuh"

namespace tigon {
namespace {

constexpr int kThreads = 256;

struct Samples {
  const int32_t* cu_seqlens;
  int count;
  int block_rows;
  bool causal;

  __device__ int blocks(int sample) const {
    return sample < count ? (cu_seqlens[sample + 1] - cu_seqlens[sample] + block_rows - 1) / block_rows : 0;
  }

  // Of a sample's blocks, which cost 1 to `blocks` under a causal mask and otherwise `blocks` each.
  __device__ int costlier_than(int cost, int blocks) const {
    return blocks <= cost ? 0 : blocks - (causal ? cost : 0);
  }
};

// One warp a block: it finds the block's sample, then counts the blocks that go before it.
__global__ void __launch_bounds__(kThreads)
    order_blocks(Samples samples, int32_t* counts, RowBlock* ordered) {
  wait_for_previous_kernel();
  const int slot = static_cast<int>(global_thread() / kWarpSize);
  const int lane = WarpTeam::lane();
  int sample = -1;
  int first = 0;
  int total = 0;
  for (int base = 0; base < samples.count; base += kWarpSize) {
    const int own = samples.blocks(base + lane);
    int end = own;
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end, step);
      if (lane >= step) end += before;
    }
    end += total;
    if (end - own <= slot && slot < end) {
      sample = base + lane;
      first = end - own;
    }
    total = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  if (global_thread() == 0) *reinterpret_cast<int2*>(counts) = {0, total};
  if (slot >= total) return;
  sample = __reduce_max_sync(kAllLanes, sample);
  first = __reduce_max_sync(kAllLanes, first);

  const int index = slot - first;
  const int blocks = samples.blocks(sample);
  const int cost = samples.causal ? blocks - index : blocks;
  const int ceiling = 1 << (32 - __clz(cost - 1));
  int ahead = 0;
  for (int other = lane; other < samples.count; other += kWarpSize) {
    if (other != sample)
      ahead += samples.costlier_than(other < sample ? ceiling / 2 : ceiling, samples.blocks(other));
  }
  const int rank = __reduce_add_sync(kAllLanes, ahead) + index;
  const int start = samples.cu_seqlens[sample];
  if (lane == 0) ordered[rank] = {start, samples.cu_seqlens[sample + 1] - start, index, first};
}

}  // namespace

Schedule::Schedule(const Attention& op, int block_rows, int heads, int32_t* scratch, const Gpu& gpu)
    : counts_(scratch),
      blocks_(reinterpret_cast<RowBlock*>(scratch + 4)),
      block_rows_(block_rows),
      heads_(heads),
      causal_(op.causal) {
  const int64_t blocks = most_blocks(op, block_rows);
  require(blocks * heads < INT_MAX / 2, "attention: ", op.samples, " samples of ", op.q.rows,
          " tokens in all are too many; split the batch");
  launch(gpu, order_blocks,
         {.blocks = dim3(ceil_div(blocks * kWarpSize, kThreads)), .threads = kThreads, .starts_early = true},
         Samples{op.cu_seqlens, static_cast<int>(op.samples), block_rows, op.causal}, counts_, blocks_);
}

}  // namespace tigon
