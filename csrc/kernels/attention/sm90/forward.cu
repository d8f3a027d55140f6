// The forward pass, after FlashAttention-3 (arXiv 2407.08608). One producer warp loads Q, K and V with TMA.
// Each consumer warpgroup owns 64 queries, and the warpgroups use the tensor cores in ping-pong order. A
// warpgroup's softmax thus overlaps with the others' GEMMs, and with its own PV GEMM of the previous key
// block.
#include "kernels/attention/sm90/attention.h"
#include "kernels/attention/sm90/tiles.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Params {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  Attention op;
  TileScheduler scheduler;
  int gqa_group;
};

template <int kHeadDim>
struct Forward {
  // Small heads are bound by the softmax, and a third warpgroup hides more of it.
  static constexpr int kConsumerGroups = kHeadDim == 64 ? 3 : 2;
  static constexpr int kBlockM = 64 * kConsumerGroups;
  static constexpr int kBlockN = kHeadDim == 256 ? 64 : 128;
  static constexpr int kStages = 2;
  static constexpr int kConsumerWarps = 4 * kConsumerGroups;
  static constexpr int kThreads = (kConsumerGroups + 1) * kWarpgroup;

  struct SharedStorage {
    Tile<kBlockM, kHeadDim> q;
    Tile<kBlockN, kHeadDim> k[kStages];
    Tile<kBlockN, kHeadDim> v[kStages];
    char staging[kConsumerWarps][kWarpRows * kBoxRowBytes];
    WorkTile work;  // `q_full` also publishes the work tile.
    TransactionBarrier q_full;
    Barrier q_empty;
    TmaPipeline<kStages> k_pipeline;
    TmaPipeline<kStages> v_pipeline;
  };

  const Params& params;
  SharedStorage& shared;

  __device__ void produce() const {
    PipelineState<kStages> k_pipe;
    PipelineState<kStages> v_pipe;
    for (uint32_t phase = 1;; phase ^= 1) {
      const WorkTile work = params.scheduler.next_work();
      const RowBlock& block = work.block;
      const int kv_head = work.head / params.gqa_group;
      if (WarpTeam::lane() == 0) {
        const int last_key = block.last_key_block(params.op.causal, kBlockM, kBlockN);
        if (block.seqlen > 0)
          shared.k_pipeline.load_next(shared.k, k_pipe, params.k, block.seq_start + last_key, kv_head);
        shared.q_empty.wait(phase);
        shared.work = work;
        shared.q_full.arrive_and_expect_tx(block.seqlen > 0 ? sizeof(shared.q) : 0);
        if (block.seqlen > 0)
          shared.q.load(params.q, shared.q_full, block.seq_start + block.first_query(kBlockM), work.head);
        for (int key = last_key; block.seqlen > 0 && key >= 0; key -= kBlockN) {
          if (key > 0)
            shared.k_pipeline.load_next(shared.k, k_pipe, params.k, block.seq_start + key - kBlockN, kv_head);
          shared.v_pipeline.load_next(shared.v, v_pipe, params.v, block.seq_start + key, kv_head);
        }
      }
      __syncwarp();
      if (block.seqlen == 0) return;
    }
  }

  // The online softmax of a thread's two rows.
  struct OnlineSoftmax {
    float scale_log2e;
    // The maximum starts finite, because a block may mask all of its keys for a row.
    float row_max[2] = {-1e30F, -1e30F};
    float row_sum[2] = {};  // over this thread's columns only
    float rescale[2];

    __device__ __forceinline__ void update(float (&scores)[kBlockN / 2]) {
      float max_scaled[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float new_max = row_max[row];
#pragma unroll
        for (int i = 0; i < kBlockN / 2; i += 4)
          new_max = fmaxf(new_max, fmaxf(scores[i + 2 * row], scores[i + 2 * row + 1]));
        new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, 1));
        new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, 2));
        rescale[row] = exp2_approx((row_max[row] - new_max) * scale_log2e);
        row_max[row] = new_max;
        max_scaled[row] = new_max * scale_log2e;
        row_sum[row] *= rescale[row];
      }
#pragma unroll
      for (int i = 0; i < kBlockN / 2; ++i) {
        scores[i] = exp2_approx(scores[i] * scale_log2e - max_scaled[i / 2 % 2]);
        row_sum[i / 2 % 2] += scores[i];
      }
    }
  };

  static __device__ void pingpong_wait(int warpgroup) {
    cutlass::arch::NamedBarrier::sync(2 * kWarpgroup, warpgroup);
  }
  static __device__ void pingpong_signal(int warpgroup) {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroup, warpgroup + 1 == kConsumerGroups ? 0 : warpgroup + 1);
  }

  __device__ __forceinline__ void consume() const {
    const Attention& op = params.op;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    const int warpgroup = warp / 4;
    PipelineState<kStages> k_pipe;
    PipelineState<kStages> v_pipe;
    if (warpgroup == kConsumerGroups - 1) pingpong_signal(warpgroup);
    for (uint32_t phase = 0;; phase ^= 1) {
      shared.q_full.wait(phase);
      const WorkTile work = shared.work;
      const RowBlock& block = work.block;
      if (block.seqlen == 0) break;
      const int query = block.first_query(kBlockM) + warp * kWarpRows;
      float out[kHeadDim / 2] = {};
      float scores[kBlockN / 2];
      uint32_t probs[kBlockN / 4];
      OnlineSoftmax softmax{op.scale * kLog2E};

      const auto issue_qk = [&] {
        shared.k_pipeline.full[k_pipe.stage].wait(k_pipe.phase);
        pingpong_wait(warpgroup);
        gemm_ss<kHeadDim>(scores, shared.q.k_major(64 * warpgroup), shared.k[k_pipe.stage].k_major());
      };
      const auto softmax_step = [&](int key) {
        release(shared.k_pipeline.empty[k_pipe.stage]);
        k_pipe.advance();
        apply_mask(scores, op.causal, query, key, block.seqlen);
        softmax.update(scores);
      };
      const auto issue_pv = [&] {
        shared.v_pipeline.full[v_pipe.stage].wait(v_pipe.phase);
        gemm_rs(out, probs, shared.v[v_pipe.stage].mn_major());
      };
      const auto wait_pv = [&] {
        wait_gemm<0>(out);
        release(shared.v_pipeline.empty[v_pipe.stage]);
        v_pipe.advance();
      };

      int key = block.last_key_block(params.op.causal, kBlockM, kBlockN);
      issue_qk();
      pingpong_signal(warpgroup);
      wait_gemm<0>(scores);
      softmax_step(key);
      sm90::narrow(scores, probs);
#pragma unroll 1
      for (key -= kBlockN; key >= 0; key -= kBlockN) {
        issue_qk();
        issue_pv();
        pingpong_signal(warpgroup);
        wait_gemm<1>(scores);
        softmax_step(key);
        fence_registers(scores);
        // This barrier completed long ago. The branch inside the wait stops ptxas from moving the wait for
        // the PV GEMM ahead of the softmax.
        shared.v_pipeline.full[v_pipe.stage].wait(v_pipe.phase);
        wait_pv();
        sm90::narrow(scores, probs);
#pragma unroll
        for (int i = 0; i < kHeadDim / 2; ++i) out[i] *= softmax.rescale[i / 2 % 2];
      }
      shared.q_empty.arrive();
      issue_pv();

      float inv_sum[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float sum = WarpTeam::sum(softmax.row_sum[row], 4);
        inv_sum[row] = __frcp_rn(sum);
        if (const int own_query = query + acc_row(2 * row); own_query < block.seqlen && acc_col(0) == 0) {
          op.lse[work.head * op.q.rows + block.seq_start + own_query] =
              softmax.row_max[row] * op.scale + __logf(sum);
        }
      }
      wait_pv();
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) out[i] *= inv_sum[i / 2 % 2];
      store_warp_tile(
          out, shared.staging[warp],
          op.out.block(block.seq_start + query, work.head * op.head_dim, block.seqlen - query, op.head_dim));
    }
    if (warpgroup == 0) pingpong_wait(warpgroup);
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(Forward<kHeadDim>::kThreads, 1)
    attention_forward(const __grid_constant__ Params params) {
  using Kernel = Forward<kHeadDim>;
  extern __shared__ __align__(1024) char smem[];
  auto& shared = *reinterpret_cast<typename Kernel::SharedStorage*>(smem);
  if (threadIdx.x == 0) {
    shared.q_full.init(1);
    shared.q_empty.init(Kernel::kConsumerWarps * kWarpSize);  // Every thread reads the work tile.
    shared.k_pipeline.init(Kernel::kConsumerWarps);
    shared.v_pipeline.init(Kernel::kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kConsumerGroups == 3 ? 32 : 40>();
    if (threadIdx.x < kWarpSize) Kernel{params, shared}.produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerGroups == 3 ? 160 : 232>();
    Kernel{params, shared}.consume();
  }
}

}  // namespace

int64_t scratch_size(const Sm90Attention& op) {
  return with_padded_head_dim(op.attention.head_dim, [&](auto padded_dim) {
    return TileScheduler::scratch_words(op.attention, Forward<padded_dim>::kBlockM);
  });
}

void run(const Sm90Attention& sm90_op, const Gpu& gpu) {
  const Attention& op = sm90_op.attention;
  with_padded_head_dim(op.head_dim, [&](auto padded_dim) {
    using Kernel = Forward<padded_dim>;
    const Params params{
        .q = head_tensor_map(op.q, op.head_dim, Kernel::kBlockM),
        .k = head_tensor_map(op.k, op.head_dim, Kernel::kBlockN),
        .v = head_tensor_map(op.v, op.head_dim, Kernel::kBlockN),
        .op = op,
        .scheduler = TileScheduler(op, Kernel::kBlockM, static_cast<int>(op.heads()), sm90_op.scratch, gpu),
        .gqa_group = static_cast<int>(op.heads() / op.kv_heads())};
    launch(gpu, attention_forward<padded_dim>,
           {.blocks = dim3(gpu.multiprocessors),
            .threads = Kernel::kThreads,
            .shared_bytes = sizeof(typename Kernel::SharedStorage),
            .programmatic_launch = true},
           params);
  });
}

}  // namespace tigon
