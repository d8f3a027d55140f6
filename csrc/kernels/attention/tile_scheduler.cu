#include <climits>

#include "core/error.h"
#include "kernels/attention/tile_scheduler.cuh"

namespace tigon {
namespace {

constexpr int kThreads = 256;

// A block's cost is the number of blocks that it attends to. A sequence's block i costs min(cap, top - i).
struct BlockCosts {
  int blocks;
  int cap;
  int top;

  __device__ int of(int index) const { return smaller(cap, top - index); }
  __device__ int count_above(int cost) const { return cost < cap ? smaller(blocks, top - cost) : 0; }
  __device__ int64_t total() const {
    const int64_t capped = count_above(cap - 1);
    const int64_t rest = blocks - capped;
    return capped * cap + rest * (top - capped) - rest * (rest - 1) / 2;
  }
};

struct Sequences {
  Attention op;
  int block_rows;
  bool blocks_are_keys;
  float time_per_cost;        // converts a total cost into the time that the whole GPU needs for all heads
  int max_head_major_blocks;  // Longer causal sequences run block by block.

  __device__ BlockCosts costs(int index) const {
    if (index >= op.num_seqs) return {};
    const Sequence seq = op.sequence(index);
    const int keys = (seq.length + block_rows - 1) / block_rows;
    const int queries = (seq.length - seq.prefix + block_rows - 1) / block_rows;
    // A key block that no query sees still takes a step, to write its zero gradients.
    return {blocks_are_keys ? keys : queries, blocks_are_keys ? smaller(keys, larger(queries, 1)) : keys,
            op.causal ? keys : 2 * keys};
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
  for (int other = lane; other - lane < seqs.op.num_seqs; other += kWarpSize) {
    const BlockCosts costs = seqs.costs(other);
    const int first_block = exclusive_scan(costs.blocks, total_blocks);
    const int64_t first_cost = exclusive_scan(costs.total(), total_cost);
    if (first_block <= slot && slot < first_block + costs.blocks) {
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
  const BlockCosts own = seqs.costs(seq);
  const int lead = larger(time_left, own.of(index));
  int ahead = 0;
  int64_t cost_so_far = 0;
  for (int other = lane; other - lane < seqs.op.num_seqs; other += kWarpSize) {
    const BlockCosts costs = seqs.costs(other);
    const int64_t cost_left = total_cost - exclusive_scan(costs.total(), cost_so_far);
    const int threshold = other < seq ? lead - 1 : lead;  // The earlier sequence wins a tie.
    if (other == seq) continue;
    ahead += seqs.time_for(cost_left) > threshold ? costs.blocks : costs.count_above(threshold);
  }
  const int rank = __reduce_add_sync(kAllLanes, ahead) + index;
  int head_major_from = 0;
  if (seqs.op.causal)
    head_major_from = own.blocks > seqs.max_head_major_blocks ? own.blocks : own.count_above(time_left);
  const auto [start, query_start, prefix, length] = seqs.op.sequence(seq);
  if (lane == 0)
    sorted[rank] = {{start, query_start, prefix, length, index, blocks_before}, own.blocks, head_major_from};
}

}  // namespace

TileScheduler::TileScheduler(const Attention& op, int block_rows, int heads, int32_t* scratch, const Gpu& gpu,
                             Rows rows)
    : counters_(scratch),
      blocks_(reinterpret_cast<SortedBlock*>(scratch + 4)),
      heads_(heads),
      multiprocessors_(gpu.multiprocessors) {
  const int64_t blocks = max_blocks(op, block_rows);
  require(blocks * heads < INT_MAX / 2, "attention: ", op.num_seqs, " sequences of ", op.k.rows,
          " tokens in all are too many; split the batch");
  // Causal key blocks are bound by memory bandwidth unless they share Q, dO and dQ in L2, so they leave their
  // sequence as late as possible. Other blocks favour an even finish, by taking the time left for shorter.
  const bool favours_l2 = op.causal && rows == Rows::keys;
  const float margin = favours_l2 ? 1.0F : 4.0F;
  const Sequences seqs{
      .op = op,
      .block_rows = block_rows,
      .blocks_are_keys = rows == Rows::keys,
      .time_per_cost = static_cast<float>(heads) / static_cast<float>(gpu.multiprocessors) / margin,
      .max_head_major_blocks = favours_l2 ? 3 * gpu.multiprocessors / 2 / heads : 0};
  launch(gpu, attention_sort_blocks,
         {.blocks = dim3(ceil_div(blocks * kWarpSize, kThreads)),
          .threads = kThreads,
          .programmatic_launch = true},
         seqs, counters_, blocks_);
}

}  // namespace tigon
