// The backward pass for head dimensions up to 128. Each consumer warpgroup owns 64 of the block's 128 keys,
// and takes two ping-pong turns in a step: one for S and dP, and one for dQ, dV and dK. dQ needs dS from both
// warpgroups, so its GEMM runs one step late. The consumers only stage dQ in shared memory, and two of the
// producer warps add it to global memory.
#include "kernels/attention/sm90/backward.cuh"

namespace tigon {
namespace {

using namespace sm90;

BackwardTiling tiling_for(const Attention& op) {
  return {.block_m = backward_block_m(op.head_dim), .grad_q_warps = kBackwardConsumerGroups};
}

template <int kHeadDim>
struct Backward {
  using Mainloop = BackwardMainloop<kHeadDim>;
  static constexpr int kBlockN = Mainloop::kBlockN;
  static constexpr int kBlockM = Mainloop::kBlockM;
  static constexpr int kProducerWarps = 1 + kBackwardConsumerGroups;
  // Each warpgroup computes a 64 x 64 tile of dQ, which is half of its rows or half of its columns.
  static constexpr bool kSplitsGradQRows = kBlockM == 128;

  struct SharedStorage {
    typename Mainloop::Tiles tiles;
    // The ping-pong order guards these buffers. A warpgroup passes its second turn on only after its dS has
    // been written and its dQ GEMM has finished.
    Tile<kBlockN, kBlockM> grad_scores[2];
    StagingBuffer<2> staging[kBackwardConsumerWarps];
    typename Mainloop::Control control;
    Barrier staging_full[kBackwardConsumerGroups];
    Barrier staging_empty[kBackwardConsumerGroups];

    __device__ void init() {
      control.init(kBackwardConsumerWarps + kBackwardConsumerGroups);
      for (int warpgroup = 0; warpgroup < kBackwardConsumerGroups; ++warpgroup) {
        staging_full[warpgroup].init(4);
        staging_empty[warpgroup].init(1);
      }
    }
  };

  static __device__ void produce(const BackwardParams& params, SharedStorage& shared) {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
    warp == 0 ? Mainloop::produce(params, shared.tiles, shared.control)
              : add_grad_q(params, shared, warp - 1);
  }

  // Adds the dQ tiles that one warpgroup stages to global memory. In deterministic mode, the key blocks add
  // in order.
  static __device__ void add_grad_q(const BackwardParams& params, SharedStorage& shared, int warpgroup) {
    const int head_dim = static_cast<int>(params.op.forward.head_dim);
    const int first_row = kSplitsGradQRows ? 64 * warpgroup : 0;
    const int first_col = kSplitsGradQRows ? 0 : 64 * warpgroup;
    uint32_t staging_phase = 0;
    for (uint32_t phase = 0;; phase ^= 1) {
      shared.control.kv_full.wait(phase);
      const WorkTile work = shared.control.work;
      if (work.block.seqlen == 0) return;
      shared.control.kv_empty.arrive();
      auto steps = Mainloop::steps_of(params, work);
      do {
        const BackwardStep step = steps.step;
        const auto semaphore = [&] {
          return GradQSemaphore(params.plan, {kBlockM, kBackwardConsumerGroups}, kBlockN, work.block, step,
                                warpgroup);
        };
        if (params.op.deterministic) semaphore().acquire();
        shared.staging_full[warpgroup].wait(staging_phase);
        staging_phase ^= 1;
        cute::tma_store_fence();  // Fencing here spares the consumers the wait for their stores.
        if (cute::elect_one_sync()) {
#pragma unroll
          for (int warp = 0; warp < 4; ++warp) {
            const int token = work.block.query_start + step.query + first_row + warp * kWarpRows;
            shared.staging[4 * warpgroup + warp].reduce(params.grad_q, first_col, token, step.head, head_dim);
          }
        }
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
        __syncwarp();
        release(shared.staging_empty[warpgroup]);
        if (params.op.deterministic) {
          asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
          semaphore().release();
        }
      } while (steps.advance());
    }
  }

  static __device__ __forceinline__ void consume(const BackwardParams& params, SharedStorage& shared) {
    auto& tiles = shared.tiles;
    auto& control = shared.control;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    const int warpgroup = warp / 4;
    const PingPong<kBackwardConsumerGroups> turn(warpgroup);
    PipelineState<Mainloop::kStages> pipe;
    int parity = 0;  // of the number of dQ tiles so far
    for (uint32_t phase = 0;; phase ^= 1) {
      control.kv_full.wait(phase);
      const WorkTile work = control.work;
      const RowBlock& block = work.block;
      if (block.seqlen == 0) return;
      const int key = block.index * kBlockN + warp * kWarpRows;
      float grad_k[kHeadDim / 2] = {};
      float grad_v[kHeadDim / 2] = {};

      const auto issue_grad_q = [&](float(&grad_q)[32]) {
        gemm_ss<kBlockN>(grad_q, shared.grad_scores[parity].mn_major(kSplitsGradQRows ? warpgroup : 0),
                         tiles.k.mn_major(kSplitsGradQRows ? 0 : warpgroup));
      };
      const auto wait_for_staging = [&] { shared.staging_empty[warpgroup].wait(parity ^ 1); };
      const auto stage_grad_q = [&](const float(&grad_q)[32]) {
        shared.staging[warp].write(grad_q);
        __syncwarp();
        release(shared.staging_full[warpgroup]);
        parity ^= 1;
      };
      const auto run_step = [&](int query, auto has_previous) {
        float scores[kBlockM / 2];
        float grad_probs[kBlockM / 2];
        control.full[pipe.stage].wait(pipe.phase);
        turn.wait();
        Mainloop::template issue_biased_gemm<false>(scores, tiles, control, pipe.stage, 64 * warpgroup);
        Mainloop::template issue_biased_gemm<true>(grad_probs, tiles, control, pipe.stage, 64 * warpgroup);
        turn.pass();
        wait_gemm<1>(scores);
        Mainloop::recompute_softmax(scores, params.op.forward, key, query, block.seqlen);
        fence_registers(scores);
        wait_gemm<0>(grad_probs);
        Mainloop::softmax_backward(grad_probs, scores);
        uint32_t probs[kBlockM / 4];
        uint32_t grad_scores[kBlockM / 4];
        sm90::narrow(scores, probs);
        sm90::narrow(grad_probs, grad_scores);
        fence_registers(probs);
        fence_registers(grad_scores);
#pragma unroll
        for (int col = 0; col < kBlockM; col += 16) {
          char* box = shared.grad_scores[has_previous ? parity ^ 1 : parity].boxes[col / kBoxCols];
          stmatrix_x4(box + warp * kWarpRows * kBoxRowBytes, col % kBoxCols, grad_scores + col / 4);
        }

        float grad_q[32];
        turn.wait();
        if constexpr (has_previous) issue_grad_q(grad_q);
        gemm_rs(grad_v, probs, tiles.grad_out[pipe.stage].mn_major());
        gemm_rs(grad_k, grad_scores, tiles.q[pipe.stage].mn_major());
        cute::tma_store_fence();
        if constexpr (has_previous) wait_gemm<2>(grad_q);
        turn.pass();
        if constexpr (has_previous) {
          wait_for_staging();
          stage_grad_q(grad_q);
        }
        wait_gemm<0>(grad_v);
        fence_registers(grad_k);
        release(control.empty[pipe.stage]);
        pipe.advance();
      };

      auto steps = Mainloop::steps_of(params, work);
      run_step(steps.step.query, cute::false_type{});
#pragma unroll 1
      while (steps.advance()) run_step(steps.step.query, cute::true_type{});
      float grad_q[32];
      turn.wait();
      issue_grad_q(grad_q);
      wait_gemm<0>(grad_q);
      turn.pass();
      control.kv_empty.arrive();

#pragma unroll
      for (float& value : grad_v) value *= params.inv_scale;
      wait_for_staging();
      shared.staging[warp].store_grad_kv(grad_k, params, params.grad_k, params.op.grad_k, work, key);
      shared.staging[warp].store_grad_kv(grad_v, params, params.grad_v, params.op.grad_v, work, key);
      __syncwarp();
      stage_grad_q(grad_q);
    }
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    attention_backward(const __grid_constant__ BackwardParams params) {
  backward_kernel_body<Backward<kHeadDim>>(params);
}

}  // namespace

int64_t scratch_size(const Sm90AttentionBackward& op) {
  return backward_scratch_size(op, tiling_for(op.forward));
}

void run(const Sm90AttentionBackward& op, const Gpu& gpu) {
  const Attention& forward = op.forward;
  const int64_t head_dim = forward.head_dim;
  const BackwardParams params{.q = tile_maps(forward.q, head_dim, backward_block_m(head_dim)),
                              .k = tile_maps(forward.k, head_dim, backward_block_n(head_dim)),
                              .v = tile_maps(forward.v, head_dim, backward_block_n(head_dim)),
                              .grad_out = tile_maps(op.grad_out, head_dim, backward_block_m(head_dim)),
                              .grad_q = head_tensor_map(op.grad_q, head_dim, kWarpRows),
                              .grad_k = head_tensor_map(op.grad_k, head_dim, kWarpRows),
                              .grad_v = head_tensor_map(op.grad_v, head_dim, kWarpRows),
                              .op = op,
                              .plan = prepare_backward(op, tiling_for(forward), gpu),
                              .log_scale = std::log(forward.scale),
                              .inv_scale = 1.0F / forward.scale};
  with_padded_head_dim(head_dim, [&](auto padded_dim) {
    if constexpr (padded_dim > 128) {
      run_grad_kv_hdim256(params, gpu);
      run_grad_q_hdim256(params, gpu);
    } else {
      launch(gpu, attention_backward<padded_dim>, backward_grid<Backward<padded_dim>>(gpu), params);
    }
  });
}

}  // namespace tigon
