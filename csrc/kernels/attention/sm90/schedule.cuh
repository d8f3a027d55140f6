// Deals out attention's work. Samples are cut into blocks of rows, a small kernel orders the blocks, and
// persistent thread blocks draw (block, head) tickets from a counter.
//
// Costly blocks go first, so that all finish together; but only by powers of two, so that blocks of one
// sample still run side by side and share its rows in L2.
#pragma once

#include "core/launch.cuh"
#include "kernels/attention/attention.h"

namespace tigon {

struct alignas(16) RowBlock {
  int start;   // of the sample
  int length;  // of the sample; 0 when the work has run out
  int index;   // within the sample. Under a causal mask the costliest is 0
  int first;   // how many blocks the samples before it have

  // For blocks of queries, which count from the sample's end.
  __device__ int first_query(int queries) const { return ((length - 1) / queries - index) * queries; }

  // Keys are taken from the last block down, so that those with masks come first.
  __device__ int last_key_block(bool causal, int queries, int keys) const {
    return ((causal ? smaller(length, first_query(queries) + queries) : length) - 1) / keys * keys;
  }
};

struct Ticket {
  RowBlock block;
  int head;
};

class Schedule {
 public:
  static int64_t most_blocks(const Attention& op, int block_rows) {
    return op.q.rows / block_rows + op.samples;
  }
  static int64_t words(const Attention& op, int block_rows) { return 4 + 4 * most_blocks(op, block_rows); }

  // Launches the ordering.
  Schedule(const Attention& op, int block_rows, int heads, int32_t* scratch, const Gpu& gpu);

  // For a whole warp.
  __device__ Ticket draw() const {
    int number = WarpTeam::lane() == 0 ? atomicAdd(counts_, 1) : 0;
    number = __shfl_sync(kAllLanes, number, 0);
    const int rank = number / heads_;
    if (rank >= counts_[1]) return {};
    Ticket ticket{blocks_[rank], number % heads_};
    if (!causal_) {
      // A sample's blocks cost the same, so they can go a head at a time, which needs less of L2.
      const int count = (ticket.block.length + block_rows_ - 1) / block_rows_;
      const int place = ticket.block.index * heads_ + ticket.head;
      ticket.block.index = place % count;
      ticket.head = place / count;
    }
    return ticket;
  }

 private:
  int32_t* counts_;  // tickets drawn, and blocks
  RowBlock* blocks_;
  int block_rows_;
  int heads_;
  bool causal_;
};

}  // namespace tigon
