// The tile scheduler of the attention kernels. Sequences are split into row blocks, a small kernel sorts the
// blocks, and thread blocks claim (block, head) work tiles from an atomic counter.
//
// Sequences run one after another, so that the blocks of each run side by side and share its rows in L2. A
// block that would then finish after the rest of the work is moved ahead, so that all SMs finish together.
#pragma once

#include "core/launch.cuh"
#include "kernels/attention/attention.h"

namespace tigon {

// A block of one sequence's queries or keys. The first four fields are those of its Sequence.
struct alignas(8) RowBlock {
  int seq_start;
  int query_start;
  int prefix;
  int seqlen;         // 0 means that no work is left.
  int index;          // within the sequence. Under a causal mask, block 0 is the most expensive.
  int blocks_before;  // the number of blocks in all earlier sequences

  // Query blocks begin at the prefix's end. This returns the first token of the one that holds `token`.
  __device__ int query_block_of(int token, int block_m) const {
    return prefix + larger(token - prefix, 0) / block_m * block_m;
  }

  // Returns the first token of a query block. Query blocks are indexed from the end of the sequence.
  __device__ int first_query(int block_m) const {
    return query_block_of(seqlen - 1, block_m) - index * block_m;
  }

  // Returns the first token of the last key block that this query block sees.
  __device__ int last_key_block(bool causal, int block_m, int block_n) const {
    return ((causal ? smaller(seqlen, first_query(block_m) + block_m) : seqlen) - 1) / block_n * block_n;
  }
};

struct WorkTile {
  RowBlock block;
  int head;
  // Whether a key block should visit its queries from the first to the last. Causal key blocks that start
  // together and descend read the same rows at the same time, and finish at staggered times. The blocks that
  // take their places are staggered by as much, so they stay in step with each other if they ascend.
  bool ascending;
};

// A row block in the scheduler's order.
struct alignas(16) SortedBlock {
  RowBlock block;
  int blocks;  // in its sequence
  // The blocks from this index to the sequence's end are consecutive in the order, and run one head at a
  // time, which needs less of L2. Each earlier block runs all of its heads together.
  int head_major_from;
};

class TileScheduler {
 public:
  enum class Rows { queries, keys };

  static int64_t max_blocks(const Attention& op, int block_rows) {
    return op.k.rows / block_rows + op.num_seqs;
  }
  static int64_t scratch_words(const Attention& op, int block_rows) {
    return 4 + max_blocks(op, block_rows) * sizeof(SortedBlock) / sizeof(int32_t);
  }

  // Launches the kernel that sorts the blocks.
  TileScheduler(const Attention& op, int block_rows, int heads, int32_t* scratch, const Gpu& gpu,
                Rows rows = Rows::queries);

  // Claims the next work tile for one thread.
  __device__ WorkTile claim_work() const { return work_at(atomicAdd(counters_, 1)); }

  // Claims the next work tile for a warp, all of whose lanes must call this together.
  __device__ WorkTile next_work() const {
    const int work_index = WarpTeam::lane() == 0 ? atomicAdd(counters_, 1) : 0;
    return work_at(__shfl_sync(kAllLanes, work_index, 0));
  }

  // Returns a work tile by its place in the order, for kernels that launch one thread block for each.
  __device__ WorkTile work_at(int work_index) const {
    const int rank = work_index / heads_;
    if (rank >= counters_[1]) return {};
    auto [block, blocks, first] = blocks_[rank];
    const int head = work_index % heads_;
    const int wave = work_index / multiprocessors_;
    if (block.index < first) return {block, head, wave % 2 == 1};
    const int position = (block.index - first) * heads_ + head;
    block.index = first + position % (blocks - first);
    return {block, position / (blocks - first), false};
  }

 private:
  int32_t* counters_;  // [work tiles claimed so far, number of blocks]
  SortedBlock* blocks_;
  int heads_;
  int multiprocessors_;
};

}  // namespace tigon
