// What the FlashAttention kernels in sm80/ and sm90/ share.
#pragma once

#include <type_traits>

#include "kernels/attention/tile_scheduler.cuh"
#include "kernels/attention/tiled.h"

namespace tigon {

constexpr float kLog2E = 1.44269504F;

// Calls `body` with the head dimension that the kernels compute at. The extra columns are loaded as zeros.
template <class Body>
auto with_padded_head_dim(int64_t head_dim, const Body& body) {
  if (head_dim <= 64) return body(std::integral_constant<int, 64>{});
  if (head_dim <= 80) return body(std::integral_constant<int, 80>{});
  if (head_dim <= 128) return body(std::integral_constant<int, 128>{});
  return body(std::integral_constant<int, 256>{});
}

inline __device__ float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// In the backward pass, a work tile is a block of block_n keys and the query heads of one split.
constexpr int backward_block_n(int64_t head_dim) { return head_dim > 128 ? 64 : 128; }

struct BackwardTiling {
  int block_m;       // queries in one step of the mainloop
  int grad_q_warps;  // warps that each add a part of a step's grad_q
};

struct BackwardPlan {
  TileScheduler scheduler;
  const float* deltas;  // [H, Q]: rowsum(out * grad_out)
  int32_t* semaphores;  // [query block][H][warp]: how many key blocks have added to that part of grad_q
  int heads;
  int heads_per_split;
};

int64_t backward_scratch_size(const TiledAttentionBackward& op, BackwardTiling tiling);
// Launches the kernels that precede the main one. They clear the semaphores and sort the work tiles.
BackwardPlan prepare_backward(const TiledAttentionBackward& op, BackwardTiling tiling, const Gpu& gpu);

// One step of the backward mainloop: a query block of one head.
struct BackwardStep {
  int query;
  int head;
};

// Visits the steps of one work tile: the query blocks that see its keys, and each of its heads.
template <int kBlockM, int kBlockN>
struct StepIterator {
  BackwardStep step;
  int first_head;
  int end_head;
  int stride;
  int final_query;

  __device__ StepIterator(const WorkTile& work, int heads_per_split, bool causal, bool ascending = false)
      : first_head(work.head * heads_per_split),
        end_head(first_head + heads_per_split),
        stride(ascending ? kBlockM : -kBlockM) {
    const int min_query = work.block.query_block_of(causal ? work.block.index * kBlockN : 0, kBlockM);
    const int max_query = work.block.query_block_of(work.block.seqlen - 1, kBlockM);
    step = {ascending ? min_query : max_query, first_head};
    final_query = ascending ? max_query : min_query;
  }

  __device__ bool advance() {
    if (++step.head < end_head) return true;
    step = {step.query + stride, first_head};
    return step.query != final_query + stride;
  }
};

// Orders the additions to one warp's part of a step's grad_q by key block. Work tiles are claimed in that
// order too, so the block that is waited for has always started.
class GradQSemaphore {
 public:
  __device__ GradQSemaphore(const BackwardPlan& plan, BackwardTiling tiling, int block_n,
                            const RowBlock& block, BackwardStep step, int warp)
      : key_block_(block.index) {
    const int64_t query_block = int64_t{block.blocks_before} * (block_n / tiling.block_m) +
                                (step.query - block.prefix) / tiling.block_m;
    count_ = plan.semaphores + (query_block * plan.heads + step.head) * tiling.grad_q_warps + warp;
  }

  __device__ void acquire() const {
    // The vote shows the compiler that the warp stays converged, so it keeps using uniform registers.
    int count;
    do {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(count_) : "memory");
    } while (__any_sync(kAllLanes, count != key_block_));
  }

  __device__ void release() const {
    __syncwarp();
    if (WarpTeam::lane() == 0)
      asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(count_), "r"(key_block_ + 1) : "memory");
  }

 private:
  int32_t* count_;
  int key_block_;
};

}  // namespace tigon
