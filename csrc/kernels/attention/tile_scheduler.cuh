// The tile scheduler of the attention kernels. Sequences are split into row blocks, a small kernel sorts the
// blocks, and thread blocks claim (block, head) work tiles from an atomic counter.
//
// Expensive blocks go first, so that all SMs finish together. Costs are compared only by powers of two, so
// that the blocks of one sequence still run side by side and share its rows in L2.
#pragma once

#include "core/launch.cuh"
#include "kernels/attention/attention.h"

namespace tigon {

struct alignas(16) RowBlock {
  int seq_start;      // the sequence's first row
  int seqlen;         // 0 means that no work is left.
  int index;          // within the sequence. Under a causal mask, block 0 is the most expensive.
  int blocks_before;  // the number of blocks in all earlier sequences

  // Returns the first row of a query block. Query blocks are indexed from the end of the sequence.
  __device__ int first_query(int block_m) const { return ((seqlen - 1) / block_m - index) * block_m; }

  // Returns the first row of the last key block that this query block sees.
  __device__ int last_key_block(bool causal, int block_m, int block_n) const {
    return ((causal ? smaller(seqlen, first_query(block_m) + block_m) : seqlen) - 1) / block_n * block_n;
  }
};

struct WorkTile {
  RowBlock block;
  int head;
};

class TileScheduler {
 public:
  static int64_t max_blocks(const Attention& op, int block_rows) {
    return op.q.rows / block_rows + op.num_seqs;
  }
  static int64_t scratch_words(const Attention& op, int block_rows) {
    return 4 + 4 * max_blocks(op, block_rows);
  }

  // Launches the kernel that sorts the blocks.
  TileScheduler(const Attention& op, int block_rows, int heads, int32_t* scratch, const Gpu& gpu);

  // Claims the next work tile. All lanes of a warp must call this together.
  __device__ WorkTile next_work() const {
    const int work_index = WarpTeam::lane() == 0 ? atomicAdd(counters_, 1) : 0;
    return work_at(__shfl_sync(kAllLanes, work_index, 0));
  }

  // Returns a work tile by its place in the order, for kernels that launch one thread block for each.
  __device__ WorkTile work_at(int work_index) const {
    const int rank = work_index / heads_;
    if (rank >= counters_[1]) return {};
    WorkTile work{blocks_[rank], work_index % heads_};
    if (!causal_) {
      // Without a causal mask, all blocks of a sequence cost the same. They can therefore run one head at a
      // time, which needs less of L2.
      const int count = (work.block.seqlen + block_rows_ - 1) / block_rows_;
      const int position = work.block.index * heads_ + work.head;
      work.block.index = position % count;
      work.head = position / count;
    }
    return work;
  }

 private:
  int32_t* counters_;  // [work tiles claimed so far, number of blocks]
  RowBlock* blocks_;
  int block_rows_;
  int heads_;
  bool causal_;
};

}  // namespace tigon
