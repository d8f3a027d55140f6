// The backward pass for head dimensions up to 128. Each consumer warpgroup owns 64 of the block's 128 keys.
// dQ needs dS from both warpgroups, so its GEMM runs one step late. The warpgroups can then drift apart, and
// one's softmax overlaps with the other's GEMMs.
#include "kernels/attention/sm90/backward.cuh"

namespace tigon {
namespace {

using namespace sm90;

template <int kHeadDim>
struct Backward {
  static constexpr int kStages = kHeadDim == 64 ? 2 : 3;
  using Mainloop = BackwardMainloop<kHeadDim, kStages>;
  static constexpr int kBlockN = Mainloop::kBlockN;
  static constexpr int kBlockM = Mainloop::kBlockM;
  // Each warpgroup computes a 64 x 64 tile of dQ, which is half of its rows or half of its columns.
  static constexpr bool kSplitsGradQRows = kBlockM == 128;

  struct SharedStorage {
    typename Mainloop::Tiles tiles;
    Tile<kBlockN, kBlockM> grad_scores[2];
    StagingBuffer<2> staging[kBackwardConsumerWarps];
    typename Mainloop::Control control;
    Barrier grad_scores_full[2];
    Barrier grad_scores_empty[2];

    __device__ void init() {
      control.init();
      for (int i = 0; i < 2; ++i) {
        grad_scores_full[i].init(kBackwardConsumerWarps);
        grad_scores_empty[i].init(kBackwardConsumerWarps);
      }
    }
  };

  static __device__ void produce(const BackwardParams& params, SharedStorage& shared) {
    Mainloop::produce(params, shared.tiles, shared.control);
  }

  static __device__ __forceinline__ void consume(const BackwardParams& params, SharedStorage& shared) {
    const Attention& op = params.op.forward;
    auto& tiles = shared.tiles;
    auto& control = shared.control;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    const int warpgroup = warp / 4;
    PipelineState<kStages> pipe;
    PipelineState<2> write_pipe;
    PipelineState<2> read_pipe;
    for (uint32_t phase = 0;; phase ^= 1) {
      control.kv_full.wait(phase);
      const WorkTile work = control.work;
      const RowBlock& block = work.block;
      if (block.seqlen == 0) return;
      const int key = block.index * kBlockN + warp * kWarpRows;
      float grad_k[kHeadDim / 2] = {};
      float grad_v[kHeadDim / 2] = {};

      const auto issue_grad_q = [&](float(&grad_q)[32]) {
        shared.grad_scores_full[read_pipe.stage].wait(read_pipe.phase);
        gemm_ss<kBlockN>(grad_q,
                         shared.grad_scores[read_pipe.stage].mn_major(kSplitsGradQRows ? warpgroup : 0),
                         tiles.k.mn_major(kSplitsGradQRows ? 0 : warpgroup));
      };
      const auto add_grad_q = [&](const float(&grad_q)[32], BackwardStep step) {
        release(shared.grad_scores_empty[read_pipe.stage]);
        read_pipe.advance();
        const int token = block.seq_start + step.query + (kSplitsGradQRows ? warp : warp % 4) * kWarpRows;
        Mainloop::add_in_order(params, block, step, warp, [&] {
          shared.staging[warp].add(grad_q, params.grad_q, kSplitsGradQRows ? 0 : 64 * warpgroup, token,
                                   step.head, op.head_dim);
        });
      };
      const auto run_step = [&](BackwardStep step, auto has_previous, BackwardStep previous) {
        float scores[kBlockM / 2];
        float grad_probs[kBlockM / 2];
        control.full[pipe.stage].wait(pipe.phase);
        gemm_ss<kHeadDim>(scores, tiles.k.k_major(64 * warpgroup), tiles.q[pipe.stage].k_major());
        gemm_ss<kHeadDim>(grad_probs, tiles.v.k_major(64 * warpgroup), tiles.grad_out[pipe.stage].k_major());
        wait_gemm<1>(scores);
        Mainloop::recompute_softmax(scores, op, control.lse_log2[pipe.stage], key, step.query, block.seqlen);
        fence_registers(scores);
        wait_gemm<0>(grad_probs);
        Mainloop::softmax_backward(grad_probs, scores, control.deltas[pipe.stage]);
        uint32_t probs[kBlockM / 4];
        uint32_t grad_scores[kBlockM / 4];
        sm90::narrow(scores, probs);
        sm90::narrow(grad_probs, grad_scores);
        fence_registers(probs);
        fence_registers(grad_scores);

        shared.grad_scores_empty[write_pipe.stage].wait(write_pipe.phase ^ 1);
#pragma unroll
        for (int col = 0; col < kBlockM; col += 16) {
          char* box = shared.grad_scores[write_pipe.stage].boxes[col / kBoxCols];
          stmatrix_x4(box + warp * kWarpRows * kBoxRowBytes, col % kBoxCols, grad_scores + col / 4);
        }
        float grad_q[32];
        if constexpr (has_previous) issue_grad_q(grad_q);
        gemm_rs(grad_v, probs, tiles.grad_out[pipe.stage].mn_major());
        gemm_rs(grad_k, grad_scores, tiles.q[pipe.stage].mn_major());

        cute::tma_store_fence();
        __syncwarp();
        release(shared.grad_scores_full[write_pipe.stage]);
        write_pipe.advance();
        if constexpr (has_previous) {
          wait_gemm<2>(grad_q);
          add_grad_q(grad_q, previous);
        }
        wait_gemm<0>(grad_v);
        fence_registers(grad_k);
        release(control.empty[pipe.stage]);
        pipe.advance();
      };

      auto steps = Mainloop::steps_of(params, work);
      BackwardStep previous = steps.step;
      run_step(steps.step, cute::false_type{}, previous);
#pragma unroll 1
      for (; steps.advance(); previous = steps.step) run_step(steps.step, cute::true_type{}, previous);
      float grad_q[32];
      issue_grad_q(grad_q);
      wait_gemm<0>(grad_q);
      control.kv_empty.arrive();
      add_grad_q(grad_q, previous);

      const float inv_scale = 1.0F / op.scale;
#pragma unroll
      for (float& value : grad_v) value *= inv_scale;
      shared.staging[warp].store_grad_kv(grad_k, params, params.grad_k, params.op.grad_k, work, key);
      shared.staging[warp].store_grad_kv(grad_v, params, params.grad_v, params.op.grad_v, work, key);
    }
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    attention_backward(const __grid_constant__ BackwardParams params) {
  backward_kernel_body<Backward<kHeadDim>>(params);
}

BackwardTiling tiling_for(const Attention& op) {
  return {.block_m = backward_block_m(op.head_dim), .grad_q_warps = kBackwardConsumerWarps};
}

}  // namespace

int64_t scratch_size(const Sm90AttentionBackward& op) {
  return backward_scratch_size(op, tiling_for(op.forward));
}

void run(const Sm90AttentionBackward& op, const Gpu& gpu) {
  const Attention& forward = op.forward;
  const int64_t head_dim = forward.head_dim;
  const BackwardParams params{.q = head_tensor_map(forward.q, head_dim, backward_block_m(head_dim)),
                              .k = head_tensor_map(forward.k, head_dim, backward_block_n(head_dim)),
                              .v = head_tensor_map(forward.v, head_dim, backward_block_n(head_dim)),
                              .grad_out = head_tensor_map(op.grad_out, head_dim, backward_block_m(head_dim)),
                              .grad_q = head_tensor_map(op.grad_q, head_dim, kWarpRows),
                              .grad_k = head_tensor_map(op.grad_k, head_dim, kWarpRows),
                              .grad_v = head_tensor_map(op.grad_v, head_dim, kWarpRows),
                              .op = op,
                              .plan = prepare_backward(op, tiling_for(forward), gpu),
                              .log2_scale = std::log2(forward.scale)};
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
