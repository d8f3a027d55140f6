#include <climits>

#include "core/error.h"
#include "kernels/attention/tile_scheduler.cuh"

namespace tigon {
namespace {

constexpr int kThreads = 256;

// A block's cost is the number of blocks that it attends to. Under a causal mask the blocks of a sequence
// cost from `blocks` down to 1, and otherwise each costs `blocks`.
struct Sequences {
  const int32_t* cu_seqlens;
  int count;
  int block_rows;
  bool causal;
  float time_per_cost;        // converts a total cost into the time that the whole GPU needs for all heads
  int max_head_major_blocks;  // Longer causal sequences run block by block.

  __device__ int blocks(int seq) const {
    return seq < count ? (cu_seqlens[seq + 1] - cu_seqlens[seq] + block_rows - 1) / block_rows : 0;
  }
  __device__ int64_t total_cost(int64_t blocks) const {
    return causal ? blocks * (blocks + 1) / 2 : blocks * blocks;
  }
  __device__ int count_costlier_than(int cost, int blocks) const {
    return blocks <= cost ? 0 : blocks - (causal ? cost : 0);
  }
  __device__ int time_for(int64_t cost) const {
    return __float2int_rz(static_cast<float>(cost) * time_per_cost);
  }
};

// Returns the sum of `value` over earlier lanes plus `total`, and adds the sum over all lanes to `total`.
template <class T>
__device__ T exclusive_scan(T value, T& total) {
  T end = value;
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T before = __shfl_up_sync(kAllLanes, end, step);
    if (WarpTeam::lane() >= step) end += before;
  }
  end += total;
  total = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  return end - value;
}

// Blocks are sorted by how long before the end they must start: the time for their own sequence and all
// later ones, or their own cost if that is larger. Each warp places one block. It finds the block's sequence,
// and then counts the blocks that precede it.
__global__ void __launch_bounds__(kThreads)
    attention_sort_blocks(Sequences seqs, int32_t* counters, SortedBlock* sorted) {
  wait_for_previous_kernel();
  const int slot = static_cast<int>(global_thread() / kWarpSize);
  const int lane = WarpTeam::lane();
  int seq = -1;
  int blocks_before = 0;
  int64_t cost_before = 0;
  int total_blocks = 0;
  int64_t total_cost = 0;
  for (int other = lane; other - lane < seqs.count; other += kWarpSize) {
    const int blocks = seqs.blocks(other);
    const int first_block = exclusive_scan(blocks, total_blocks);
    const int64_t first_cost = exclusive_scan(seqs.total_cost(blocks), total_cost);
    if (first_block <= slot && slot < first_block + blocks) {
      seq = other;
      blocks_before = first_block;
      cost_before = first_cost;
    }
  }
  if (global_thread() == 0) *reinterpret_cast<int2*>(counters) = {0, total_blocks};
  if (slot >= total_blocks) return;
  seq = __reduce_max_sync(kAllLanes, seq);
  blocks_before = __shfl_sync(kAllLanes, blocks_before, seq % kWarpSize);
  const int time_left = seqs.time_for(total_cost - __shfl_sync(kAllLanes, cost_before, seq % kWarpSize));

  const int index = slot - blocks_before;
  const int blocks = seqs.blocks(seq);
  const int lead = larger(time_left, seqs.causal ? blocks - index : blocks);
  int ahead = 0;
  int64_t cost_so_far = 0;
  for (int other = lane; other - lane < seqs.count; other += kWarpSize) {
    const int other_blocks = seqs.blocks(other);
    const int64_t cost_left = total_cost - exclusive_scan(seqs.total_cost(other_blocks), cost_so_far);
    const int threshold = other < seq ? lead - 1 : lead;  // The earlier sequence wins a tie.
    if (other == seq) continue;
    ahead += seqs.time_for(cost_left) > threshold ? other_blocks
                                                  : seqs.count_costlier_than(threshold, other_blocks);
  }
  const int rank = __reduce_add_sync(kAllLanes, ahead) + index;
  int head_major_from = 0;
  if (seqs.causal)
    head_major_from =
        blocks > seqs.max_head_major_blocks ? blocks : seqs.count_costlier_than(time_left, blocks);
  const int seq_start = seqs.cu_seqlens[seq];
  if (lane == 0)
    sorted[rank] = {{seq_start, seqs.cu_seqlens[seq + 1] - seq_start, index, blocks_before}, head_major_from};
}

}  // namespace

TileScheduler::TileScheduler(const Attention& op, int block_rows, int heads, int32_t* scratch, const Gpu& gpu,
                             Rows rows)
    : counters_(scratch),
      blocks_(reinterpret_cast<SortedBlock*>(scratch + 4)),
      block_rows_(block_rows),
      heads_(heads),
      multiprocessors_(gpu.multiprocessors) {
  const int64_t blocks = max_blocks(op, block_rows);
  require(blocks * heads < INT_MAX / 2, "attention: ", op.num_seqs, " sequences of ", op.q.rows,
          " tokens in all are too many; split the batch");
  // Causal key blocks are bound by memory bandwidth unless they share Q, dO and dQ in L2, so they leave their
  // sequence as late as possible. Other blocks favour an even finish, by taking the time left for shorter.
  const bool favours_l2 = op.causal && rows == Rows::keys;
  const float margin = favours_l2 ? 1.0F : 4.0F;
  const Sequences seqs{
      .cu_seqlens = op.cu_seqlens,
      .count = static_cast<int>(op.num_seqs),
      .block_rows = block_rows,
      .causal = op.causal,
      .time_per_cost = static_cast<float>(heads) / static_cast<float>(gpu.multiprocessors) / margin,
      .max_head_major_blocks = favours_l2 ? 3 * gpu.multiprocessors / 2 / heads : 0};
  launch(gpu, attention_sort_blocks,
         {.blocks = dim3(ceil_div(blocks * kWarpSize, kThreads)),
          .threads = kThreads,
          .programmatic_launch = true},
         seqs, counters_, blocks_);
}

}  // namespace tigon
