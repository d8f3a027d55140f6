// Code that the backward kernels share. A thread block holds one block of K and V, with dK and dV in
// registers. For each query head that it serves, a producer warp streams in the query blocks that see those
// keys, from the last to the first. Everything is transposed, so scores are [keys, queries].
//
// The softmax scale is folded into the probabilities. dQ and dK then need no scaling, and dV is divided by
// the scale at the end.
#pragma once

#include "kernels/attention/sm90/attention.h"
#include "kernels/attention/sm90/tiles.cuh"

namespace tigon::sm90 {

constexpr int kBackwardConsumerWarps = 8;
constexpr int kBackwardThreads = 3 * kWarpgroup;

constexpr int backward_block_m(int64_t head_dim) { return head_dim <= 64 ? 128 : 64; }

struct BackwardParams {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap grad_out;
  // The three gradients' descriptors are for fp32. Those of grad_k and grad_v are used only with splits.
  CUtensorMap grad_q;
  CUtensorMap grad_k;
  CUtensorMap grad_v;
  Sm90AttentionBackward op;
  BackwardPlan plan;
  float log2_scale;
};

void run_grad_kv_hdim256(const BackwardParams& params, const Gpu& gpu);
void run_grad_q_hdim256(const BackwardParams& params, const Gpu& gpu);

template <int kHeadDim, int kStages>
struct BackwardMainloop {
  static constexpr int kBlockN = backward_block_n(kHeadDim);
  static constexpr int kBlockM = backward_block_m(kHeadDim);

  struct Tiles {
    Tile<kBlockN, kHeadDim> k;
    Tile<kBlockN, kHeadDim> v;
    Tile<kBlockM, kHeadDim> q[kStages];
    Tile<kBlockM, kHeadDim> grad_out[kStages];
  };

  struct Control {
    // lse * log2(e) - log2(scale). It is infinite past the end of the sequence, so those rows contribute
    // zero.
    float lse_log2[kStages][kBlockM];
    float deltas[kStages][kBlockM];
    WorkTile work;  // `kv_full` also publishes the work tile.
    TransactionBarrier kv_full;
    Barrier kv_empty;
    TransactionBarrier full[kStages];
    Barrier empty[kStages];

    __device__ void init() {
      kv_full.init(1);
      kv_empty.init(kBackwardConsumerWarps * kWarpSize);  // Every thread reads the work tile.
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(1 + kWarpSize);
        empty[stage].init(kBackwardConsumerWarps);
      }
    }
  };

  static __device__ StepIterator<kBlockM, kBlockN> steps_of(const BackwardParams& params,
                                                            const WorkTile& work) {
    return {work, params.plan.heads_per_split, params.op.forward.causal};
  }

  static __device__ void produce(const BackwardParams& params, Tiles& tiles, Control& control) {
    const Attention& op = params.op.forward;
    const int lane = WarpTeam::lane();
    PipelineState<kStages> pipe;
    for (uint32_t phase = 1;; phase ^= 1) {
      const WorkTile work = params.plan.scheduler.next_work();
      const RowBlock& block = work.block;
      const auto load_step = [&](BackwardStep step) {
        float lse[kBlockM / kWarpSize];
        float deltas[kBlockM / kWarpSize];
#pragma unroll
        for (int i = 0; i < kBlockM / kWarpSize; ++i) {
          const int query = step.query + i * kWarpSize + lane;
          const int64_t index = step.head * op.q.rows + block.seq_start + query;
          lse[i] = query < block.seqlen ? op.lse[index] : INFINITY;
          deltas[i] = query < block.seqlen ? params.plan.deltas[index] : 0.0F;
        }
        TransactionBarrier& full = control.full[pipe.stage];
        control.empty[pipe.stage].wait(pipe.phase ^ 1);
        if (lane == 0) {
          full.arrive_and_expect_tx(2 * sizeof(tiles.q[0]));
          tiles.q[pipe.stage].load(params.q, full, block.seq_start + step.query, step.head);
          tiles.grad_out[pipe.stage].load(params.grad_out, full, block.seq_start + step.query, step.head);
        }
#pragma unroll
        for (int i = 0; i < kBlockM / kWarpSize; ++i) {
          control.lse_log2[pipe.stage][i * kWarpSize + lane] = lse[i] * kLog2E - params.log2_scale;
          control.deltas[pipe.stage][i * kWarpSize + lane] = deltas[i];
        }
        full.arrive();
        pipe.advance();
      };
      auto steps = steps_of(params, work);
      if (block.seqlen > 0) load_step(steps.step);
      control.kv_empty.wait(phase);
      if (lane == 0) {
        control.work = work;
        control.kv_full.arrive_and_expect_tx(block.seqlen > 0 ? 2 * sizeof(tiles.k) : 0);
        if (block.seqlen > 0) {
          const int token = block.seq_start + block.index * kBlockN;
          tiles.k.load(params.k, control.kv_full, token, work.head / params.op.splits);
          tiles.v.load(params.v, control.kv_full, token, work.head / params.op.splits);
        }
      }
      if (block.seqlen == 0) return;
      while (steps.advance()) load_step(steps.step);
    }
  }

  // Turns scores into probabilities times the softmax scale. `key` is the first of this warp's 16 keys.
  static __device__ __forceinline__ void recompute_softmax(float (&scores)[kBlockM / 2], const Attention& op,
                                                           const float* lse_log2, int key, int query,
                                                           int seqlen) {
    if (key + kWarpRows > (op.causal ? query : seqlen)) {
      int first_visible_query[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int own_key = key + acc_row(2 * row);
        first_visible_query[row] =
            op.causal ? own_key - query - acc_col(0) : (own_key < seqlen ? 0 : kBlockM);
      }
#pragma unroll
      for (int i = 0; i < kBlockM / 2; ++i) {
        scores[i] = i / 4 * 8 + i % 2 < first_visible_query[i / 2 % 2] ? -INFINITY : scores[i];
      }
    }
    const float scale_log2e = op.scale * kLog2E;
#pragma unroll
    for (int i = 0; i < kBlockM / 2; i += 4) {
      const float2 lse = *reinterpret_cast<const float2*>(lse_log2 + acc_col(i));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        scores[i + j] = exp2_approx(scores[i + j] * scale_log2e - (j % 2 == 0 ? lse.x : lse.y));
    }
  }

  // Turns dP into dS = P * (dP - delta), in place.
  static __device__ __forceinline__ void softmax_backward(float (&grad)[kBlockM / 2],
                                                          const float (&probs)[kBlockM / 2],
                                                          const float* deltas) {
#pragma unroll
    for (int i = 0; i < kBlockM / 2; i += 4) {
      const float2 delta = *reinterpret_cast<const float2*>(deltas + acc_col(i));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        grad[i + j] = probs[i + j] * (grad[i + j] - (j % 2 == 0 ? delta.x : delta.y));
    }
  }

  // Calls add(), which adds this warp's contribution to a step's grad_q. In deterministic mode, the key
  // blocks add in order.
  template <class Add>
  static __device__ __forceinline__ void add_in_order(const BackwardParams& params, const RowBlock& block,
                                                      BackwardStep step, int warp, const Add& add) {
    const auto semaphore = [&] {
      return GradQSemaphore(params.plan, {kBlockM, kBackwardConsumerWarps}, kBlockN, block, step, warp);
    };
    if (params.op.deterministic) semaphore().acquire();
    add();
    if (params.op.deterministic) {
      asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
      semaphore().release();
    }
  }
};

// A warp's staging buffer for its output, as TMA boxes of 16 rows of 32 floats.
template <int kBoxes>
struct StagingBuffer {
  static constexpr int kCols = kBoxRowBytes / sizeof(float);
  char boxes[kBoxes][kWarpRows * kBoxRowBytes];

  __device__ void wait_until_free() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

  // Adds a warp's accumulators to fp32 global memory with a TMA reduction, up to column head_dim. Rows past
  // the end of the sequence add zeros to the next sequence's rows.
  template <int kCount>
  __device__ __forceinline__ void add(const float (&acc)[kCount], const CUtensorMap& map, int col, int token,
                                      int head, int head_dim) {
    const int lane = WarpTeam::lane();
    // Odd rows write their two halves in the opposite order, which avoids bank conflicts.
    const bool swaps = lane / 4 % 2 != 0;
    const int byte_offset = lane / 4 * kBoxRowBytes + ((lane % 4 * 8 + (swaps ? 64 : 0)) ^ (lane / 4 * 16));
    const auto pair = [&](int i) { return i < kCount ? float2{acc[i], acc[i + 1]} : float2{}; };
#pragma unroll
    for (int first_col = 0; first_col < 2 * kCount; first_col += kBoxes * kCols) {
      wait_until_free();
#pragma unroll
      for (int offset = 0; offset < kBoxes * kCols / 2; offset += 2) {
        const int i = first_col / 2 + offset;
        if (i / 16 * 16 >= kCount) continue;
        char* box = boxes[offset / 16] + i / 2 % 2 * 8 * kBoxRowBytes;
        *reinterpret_cast<float2*>(box + (byte_offset ^ (i / 4 % 4 * 32))) = swaps ? pair(i ^ 8) : pair(i);
      }
      cute::tma_store_fence();
      __syncwarp();
      if (cute::elect_one_sync()) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          const int offset = first_col + box * kCols;
          if (offset < 2 * kCount && col + offset < head_dim)
            cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, boxes[box], col + offset, token, head);
        }
      }
      cute::tma_store_arrive();
    }
  }

  // Writes a warp's rows of grad_k or grad_v. With splits they are accumulated, and otherwise stored.
  template <int kCount>
  __device__ __forceinline__ void store_grad_kv(const float (&acc)[kCount], const BackwardParams& params,
                                                const CUtensorMap& map, const Matrix& out,
                                                const WorkTile& work, int key) {
    const int head_dim = static_cast<int>(params.op.forward.head_dim);
    const int token = work.block.seq_start + key;
    if (params.op.splits > 1) return add(acc, map, 0, token, work.head / params.op.splits, head_dim);
    wait_until_free();
    store_warp_tile(acc, boxes[0], out.block(token, work.head * head_dim, work.block.seqlen - key, head_dim));
  }
};

// The body of each backward kernel. The first warpgroup holds the producer, and the other two are consumers.
template <class Kernel, class KernelParams>
__device__ __forceinline__ void backward_kernel_body(const KernelParams& params) {
  extern __shared__ __align__(1024) char smem[];
  auto& shared = *reinterpret_cast<typename Kernel::SharedStorage*>(smem);
  if (threadIdx.x == 0) {
    shared.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (threadIdx.x < kWarpSize) Kernel::produce(params, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Kernel::consume(params, shared);
    cute::tma_store_wait<0>();
  }
}

template <class Kernel>
Grid backward_grid(const Gpu& gpu) {
  return {.blocks = dim3(gpu.multiprocessors),
          .threads = kBackwardThreads,
          .shared_bytes = sizeof(typename Kernel::SharedStorage),
          .programmatic_launch = true};
}

}  // namespace tigon::sm90
