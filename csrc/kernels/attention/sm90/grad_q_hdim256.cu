// dQ for head dimensions above 128, in a separate kernel. Accumulating it in global memory, as smaller heads
// do, would cost twice their traffic for each GEMM, which is slower than recomputing the scores.
#include "kernels/attention/sm90/backward.cuh"

namespace tigon::sm90 {
namespace {

constexpr int kHeadDim = 256;
constexpr int kBlockM = 128;
constexpr int kBlockN = backward_block_n(kHeadDim);

struct Params {
  TileMaps q;
  TileMaps k;
  TileMaps v;
  TileMaps grad_out;
  Attention op;
  Matrix grad_q;
  TileScheduler scheduler;
  const float* deltas;
  int gqa_group;
};

struct GradQHdim256 {
  static constexpr int kProducerWarps = 1;

  struct SharedStorage {
    Tile<kBlockM, kHeadDim> q;
    Tile<kBlockM, kHeadDim> grad_out;
    Tile<kBlockN, kHeadDim> k[2];
    // Shared memory cannot hold two stages of V, so V is used first and released early.
    Tile<kBlockN, kHeadDim> v[1];
    WorkTile work;
    TmaPipeline<1> q_pipeline;
    TmaPipeline<2> k_pipeline;
    TmaPipeline<1> v_pipeline;

    __device__ void init() {
      q_pipeline.init(kBackwardConsumerWarps * kWarpSize);  // Every thread reads the work tile.
      k_pipeline.init(kBackwardConsumerWarps);
      v_pipeline.init(kBackwardConsumerWarps);
    }
  };

  static __device__ int last_key_block(const Attention& op, const RowBlock& block) {
    return block.last_key_block(op.causal, kBlockM, kBlockN);
  }

  static __device__ void produce(const Params& params, SharedStorage& shared) {
    PipelineState<2> k_pipe;
    PipelineState<1> v_pipe;
    for (uint32_t phase = 1;; phase ^= 1) {
      const WorkTile work = params.scheduler.next_work();
      const RowBlock& block = work.block;
      const int kv_head = work.head / params.gqa_group;
      if (WarpTeam::lane() == 0) {
        TransactionBarrier& full = shared.q_pipeline.full[0];
        shared.q_pipeline.empty[0].wait(phase);
        shared.work = work;
        full.arrive_and_expect_tx(block.seqlen > 0 ? 2 * shared.q.kLoadBytes : 0);
        if (block.seqlen > 0) {
          shared.q.load(params.q, full, block.query_start + block.first_query(kBlockM), work.head);
          shared.grad_out.load(params.grad_out, full, block.query_start + block.first_query(kBlockM),
                               work.head);
          for (int key = last_key_block(params.op, block); key >= 0; key -= kBlockN) {
            shared.k_pipeline.load_next(shared.k, k_pipe, params.k, block.seq_start + key, kv_head);
            shared.v_pipeline.load_next(shared.v, v_pipe, params.v, block.seq_start + key, kv_head);
          }
        }
      }
      __syncwarp();
      if (block.seqlen == 0) return;
    }
  }

  static __device__ __forceinline__ void consume(const Params& params, SharedStorage& shared) {
    const Attention& op = params.op;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    const float scale_log2e = op.scale * kLog2E;
    PipelineState<2> k_pipe;
    PipelineState<1> v_pipe;
    for (uint32_t phase = 0;; phase ^= 1) {
      shared.q_pipeline.full[0].wait(phase);
      const WorkTile work = shared.work;
      const RowBlock& block = work.block;
      if (block.seqlen == 0) return;
      const int query = block.first_query(kBlockM) + warp * kWarpRows;
      float lse_log2[2];
      float delta[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int64_t index =
            work.head * op.q.rows + block.query_start + smaller(query + acc_row(2 * row), block.seqlen - 1);
        lse_log2[row] = op.lse[index] * kLog2E;
        delta[row] = params.deltas[index];
      }
      float acc[kHeadDim / 2] = {};
      int key = last_key_block(op, block);
#pragma unroll 1
      do {
        float grad_probs[kBlockN / 2];
        float scores[kBlockN / 2];
        shared.v_pipeline.full[0].wait(v_pipe.phase);
        gemm_ss<kHeadDim>(grad_probs, shared.grad_out.k_major(warp / 4 * 64), shared.v[0].k_major());
        shared.k_pipeline.full[k_pipe.stage].wait(k_pipe.phase);
        gemm_ss<kHeadDim>(scores, shared.q.k_major(warp / 4 * 64), shared.k[k_pipe.stage].k_major());
        wait_gemm<1>(grad_probs);
        release(shared.v_pipeline.empty[0]);
        v_pipe.advance();
        wait_gemm<0>(scores);
        apply_mask(scores, op.causal, query, key, block.seqlen);
#pragma unroll
        for (int i = 0; i < kBlockN / 2; ++i) {
          scores[i] =
              exp2_approx(scores[i] * scale_log2e - lse_log2[i / 2 % 2]) * (grad_probs[i] - delta[i / 2 % 2]);
        }
        uint32_t grad_scores[kBlockN / 4];
        narrow(scores, grad_scores);
        gemm_rs(acc, grad_scores, shared.k[k_pipe.stage].mn_major());
        wait_gemm<0>(acc);
        release(shared.k_pipeline.empty[k_pipe.stage]);
        k_pipe.advance();
      } while ((key -= kBlockN) >= 0);

#pragma unroll
      for (float& value : acc) value *= op.scale;
      // Only this warp's MMAs read these rows of Q, so they can be reused as its staging buffer.
      store_warp_tile(acc, shared.q.boxes[0] + warp * kWarpRows * kBoxRowBytes,
                      params.grad_q.block(block.query_start + query, work.head * op.head_dim,
                                          block.seqlen - query, op.head_dim));
      cute::tma_store_fence();
      shared.q_pipeline.empty[0].arrive();
    }
  }
};

__global__ void __launch_bounds__(kBackwardThreads, 1)
    attention_grad_q_hdim256(const __grid_constant__ Params params) {
  backward_kernel_body<GradQHdim256>(params);
}

}  // namespace

void run_grad_q_hdim256(const BackwardParams& backward, const Gpu& gpu) {
  const Attention& op = backward.op.forward;
  const Params params{.q = tile_maps(op.q, op.head_dim, kBlockM),
                      .k = backward.k,
                      .v = backward.v,
                      .grad_out = tile_maps(backward.op.grad_out, op.head_dim, kBlockM),
                      .op = op,
                      .grad_q = backward.op.grad_q,
                      .scheduler = TileScheduler(op, kBlockM, backward.plan.heads, backward.op.scratch, gpu),
                      .deltas = backward.plan.deltas,
                      .gqa_group = static_cast<int>(op.heads() / op.kv_heads())};
  launch(gpu, attention_grad_q_hdim256, backward_grid<GradQHdim256>(gpu), params);
}

}  // namespace tigon::sm90
