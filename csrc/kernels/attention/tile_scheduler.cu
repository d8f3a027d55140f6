#include <climits>

#include "core/error.h"
#include "kernels/attention/tile_scheduler.cuh"

namespace tigon {
namespace {

constexpr int kThreads = 256;

struct Sequences {
  const int32_t* cu_seqlens;
  int count;
  int block_rows;
  bool causal;

  __device__ int blocks(int seq) const {
    return seq < count ? (cu_seqlens[seq + 1] - cu_seqlens[seq] + block_rows - 1) / block_rows : 0;
  }

  // Counts the blocks of a sequence that cost more than `cost`. Under a causal mask its blocks cost from 1 to
  // `blocks`, and otherwise each costs `blocks`.
  __device__ int count_costlier_than(int cost, int blocks) const {
    return blocks <= cost ? 0 : blocks - (causal ? cost : 0);
  }
};

// Each warp places one row block: it finds the block's sequence, and then counts the blocks that precede it.
__global__ void __launch_bounds__(kThreads)
    attention_sort_blocks(Sequences seqs, int32_t* counters, RowBlock* sorted) {
  wait_for_previous_kernel();
  const int slot = static_cast<int>(global_thread() / kWarpSize);
  const int lane = WarpTeam::lane();
  int seq = -1;
  int blocks_before = 0;
  int total = 0;
  for (int base = 0; base < seqs.count; base += kWarpSize) {
    const int seq_blocks = seqs.blocks(base + lane);
    int end = seq_blocks;
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end, step);
      if (lane >= step) end += before;
    }
    end += total;
    if (end - seq_blocks <= slot && slot < end) {
      seq = base + lane;
      blocks_before = end - seq_blocks;
    }
    total = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  if (global_thread() == 0) *reinterpret_cast<int2*>(counters) = {0, total};
  if (slot >= total) return;
  seq = __reduce_max_sync(kAllLanes, seq);
  blocks_before = __reduce_max_sync(kAllLanes, blocks_before);

  const int index = slot - blocks_before;
  const int blocks = seqs.blocks(seq);
  const int cost = seqs.causal ? blocks - index : blocks;
  const int cost_ceiling = 1 << (32 - __clz(cost - 1));
  int ahead = 0;
  for (int other = lane; other < seqs.count; other += kWarpSize) {
    if (other != seq)
      ahead += seqs.count_costlier_than(other < seq ? cost_ceiling / 2 : cost_ceiling, seqs.blocks(other));
  }
  const int rank = __reduce_add_sync(kAllLanes, ahead) + index;
  const int seq_start = seqs.cu_seqlens[seq];
  if (lane == 0) sorted[rank] = {seq_start, seqs.cu_seqlens[seq + 1] - seq_start, index, blocks_before};
}

}  // namespace

TileScheduler::TileScheduler(const Attention& op, int block_rows, int heads, int32_t* scratch, const Gpu& gpu)
    : counters_(scratch),
      blocks_(reinterpret_cast<RowBlock*>(scratch + 4)),
      block_rows_(block_rows),
      heads_(heads),
      causal_(op.causal) {
  const int64_t blocks = max_blocks(op, block_rows);
  require(blocks * heads < INT_MAX / 2, "attention: ", op.num_seqs, " sequences of ", op.q.rows,
          " tokens in all are too many; split the batch");
  launch(gpu, attention_sort_blocks,
         {.blocks = dim3(ceil_div(blocks * kWarpSize, kThreads)),
          .threads = kThreads,
          .programmatic_launch = true},
         Sequences{op.cu_seqlens, static_cast<int>(op.num_seqs), block_rows, op.causal}, counters_, blocks_);
}

}  // namespace tigon
