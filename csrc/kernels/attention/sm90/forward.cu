// The forward pass, after FlashAttention-3 (arXiv 2407.08608). One producer thread loads Q, K and V with TMA.
// Each consumer warpgroup owns 64 queries, and the warpgroups use the tensor cores in ping-pong order. A
// warpgroup's softmax thus overlaps with the others' GEMMs, and with its own PV GEMM of the previous key
// block.
#include "kernels/attention/sm90/attention.h"
#include "kernels/attention/sm90/tiles.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Params {
  TileMaps q;
  TileMaps k;
  TileMaps v;
  Attention op;
  TileScheduler scheduler;
  int gqa_group;
};

template <int kHeadDim>
struct Forward {
  // Small heads are bound by the softmax, and a third warpgroup hides more of it. Its 160 registers
  // hold at most 72 columns of the output.
  static constexpr int kConsumerGroups = kHeadDim <= 72 ? 3 : 2;
  static constexpr int kBlockM = 64 * kConsumerGroups;
  static constexpr int kBlockN = kHeadDim == 256 ? 64 : 128;
  static constexpr int kStages = 2;
  static constexpr int kConsumerWarps = 4 * kConsumerGroups;
  static constexpr int kThreads = (kConsumerGroups + 1) * kWarpgroup;

  struct SharedStorage {
    Tile<64, kHeadDim> q[kConsumerGroups];
    Tile<kBlockN, kHeadDim> k[kStages];
    Tile<kBlockN, kHeadDim> v[kStages];
    char staging[kConsumerWarps][kWarpRows * kBoxRowBytes];
    // Each warpgroup's queries have their own barriers, so the next ones load during its last softmax.
    WorkTile work[kConsumerGroups];  // `q_full` also publishes the work tile.
    TransactionBarrier q_full[kConsumerGroups];
    Barrier q_empty[kConsumerGroups];
    TmaPipeline<kStages> k_pipeline;
    TmaPipeline<kStages> v_pipeline;
  };

  const Params& params;
  SharedStorage& shared;

  __device__ void produce() const {
    PipelineState<kStages> k_pipe;
    PipelineState<kStages> v_pipe;
    WorkTile next = params.scheduler.claim_work();
    for (uint32_t phase = 1;; phase ^= 1) {
      const WorkTile work = next;
      const RowBlock& block = work.block;
      const int kv_head = work.head / params.gqa_group;
      const auto load_k = [&](int key) {
        shared.k_pipeline.load_next(shared.k, k_pipe, params.k, block.seq_start + key, kv_head);
      };
      const auto load_v = [&](int key) {
        shared.v_pipeline.load_next(shared.v, v_pipe, params.v, block.seq_start + key, kv_head);
      };
      int key = block.last_key_block(params.op.causal, kBlockM, kBlockN);
      if (block.seqlen > 0) load_k(key);
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < kConsumerGroups; ++warpgroup) {
        auto& q = shared.q[warpgroup];
        TransactionBarrier& full = shared.q_full[warpgroup];
        shared.q_empty[warpgroup].wait(phase);
        shared.work[warpgroup] = work;
        full.arrive_and_expect_tx(block.seqlen > 0 ? q.kLoadBytes : 0);
        if (block.seqlen > 0)
          q.load(params.q, full, block.query_start + block.first_query(kBlockM) + 64 * warpgroup, work.head);
      }
      if (block.seqlen == 0) return;
      for (; key > 0; key -= kBlockN) {
        load_k(key - kBlockN);
        load_v(key);
      }
      next = params.scheduler.claim_work();  // The last load must wait for its stage anyway.
      load_v(0);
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

  __device__ __forceinline__ void consume() const {
    const Attention& op = params.op;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    const int warpgroup = warp / 4;
    PipelineState<kStages> k_pipe;
    PipelineState<kStages> v_pipe;
    const PingPong<kConsumerGroups> turn(warpgroup);
    for (uint32_t phase = 0;; phase ^= 1) {
      shared.q_full[warpgroup].wait(phase);
      const WorkTile work = shared.work[warpgroup];
      const RowBlock& block = work.block;
      if (block.seqlen == 0) break;
      const int query = block.first_query(kBlockM) + warp * kWarpRows;
      float out[kHeadDim / 2] = {};
      float scores[kBlockN / 2];
      uint32_t probs[kBlockN / 4];
      OnlineSoftmax softmax{op.scale * kLog2E};

      const auto issue_qk = [&] {
        shared.k_pipeline.full[k_pipe.stage].wait(k_pipe.phase);
        turn.wait();
        gemm_ss<kHeadDim>(scores, shared.q[warpgroup].k_major(), shared.k[k_pipe.stage].k_major());
      };
      const auto softmax_step = [&](int key) {
        release(shared.k_pipeline.empty[k_pipe.stage]);
        k_pipe.advance();
        if (key == 0) shared.q_empty[warpgroup].arrive();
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
      turn.pass();
      wait_gemm<0>(scores);
      softmax_step(key);
      sm90::narrow(scores, probs);
#pragma unroll 1
      for (key -= kBlockN; key >= 0; key -= kBlockN) {
        issue_qk();
        issue_pv();
        turn.pass();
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
      issue_pv();

      float inv_sum[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float sum = WarpTeam::sum(softmax.row_sum[row], 4);
        inv_sum[row] = __frcp_rn(sum);
        if (const int own_query = query + acc_row(2 * row); own_query < block.seqlen && acc_col(0) == 0) {
          op.lse[work.head * op.q.rows + block.query_start + own_query] =
              softmax.row_max[row] * op.scale + __logf(sum);
        }
      }
      wait_pv();
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) out[i] *= inv_sum[i / 2 % 2];
      store_warp_tile(out, shared.staging[warp],
                      op.out.block(block.query_start + query, work.head * op.head_dim, block.seqlen - query,
                                   op.head_dim));
    }
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(Forward<kHeadDim>::kThreads, 1)
    attention_forward(const __grid_constant__ Params params) {
  using Kernel = Forward<kHeadDim>;
  extern __shared__ __align__(1024) char smem[];
  auto& shared = *reinterpret_cast<typename Kernel::SharedStorage*>(smem);
  if (threadIdx.x == 0) {
    for (auto& barrier : shared.q_full) barrier.init(1);
    for (auto& barrier : shared.q_empty) barrier.init(kWarpgroup);  // Every thread reads the work tile.
    shared.k_pipeline.init(Kernel::kConsumerWarps);
    shared.v_pipeline.init(Kernel::kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kConsumerGroups == 3 ? 32 : 40>();
    if (threadIdx.x < kWarpSize && cute::elect_one_sync()) Kernel{params, shared}.produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerGroups == 3 ? 160 : 232>();
    Kernel{params, shared}.consume();
  }
}

// Heads of 72 are not padded to 80, so that they can have a third warpgroup.
template <class Body>
auto with_head_dim(int64_t head_dim, const Body& body) {
  return head_dim == 72 ? body(std::integral_constant<int, 72>{}) : with_padded_head_dim(head_dim, body);
}

}  // namespace

int64_t scratch_size(const Sm90Attention& op) {
  return with_head_dim(op.attention.head_dim, [&](auto padded_dim) {
    return TileScheduler::scratch_words(op.attention, Forward<padded_dim>::kBlockM);
  });
}

void run(const Sm90Attention& sm90_op, const Gpu& gpu) {
  const Attention& op = sm90_op.attention;
  with_head_dim(op.head_dim, [&](auto padded_dim) {
    using Kernel = Forward<padded_dim>;
    const Params params{
        .q = tile_maps(op.q, op.head_dim, 64),
        .k = tile_maps(op.k, op.head_dim, Kernel::kBlockN),
        .v = tile_maps(op.v, op.head_dim, Kernel::kBlockN),
        .op = op,
        .scheduler = TileScheduler(op, Kernel::kBlockM, static_cast<int>(op.heads()), sm90_op.scratch, gpu),
        .gqa_group = static_cast<int>(op.heads() / op.kv_heads())};
    launch(gpu, attention_forward<padded_dim>,
           {.blocks = dim3(gpu.all_multiprocessors()),
            .threads = Kernel::kThreads,
            .shared_bytes = sizeof(typename Kernel::SharedStorage),
            .programmatic_launch = true},
           params);
  });
}

}  // namespace tigon
