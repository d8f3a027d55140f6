// dK and dV for head dimensions above 128. A warpgroup's registers hold only one gradient of 64 keys, so the
// two warpgroups split the work by gradient instead of by key. The first computes P and dV, and hands P to
// the second, which computes dS and dK. grad_q_hdim256.cu computes dQ.
#include "kernels/attention/sm90/backward.cuh"

namespace tigon::sm90 {
namespace {

struct GradKvHdim256 {
  static constexpr int kHeadDim = 256;
  static constexpr int kProducerWarps = 1;
  using Mainloop = BackwardMainloop<kHeadDim>;
  static constexpr int kBlockN = Mainloop::kBlockN;
  static constexpr int kBlockM = Mainloop::kBlockM;

  // The barriers with which a warp of the first warpgroup hands P to the same warp of the second.
  struct Handoff {
    Barrier full;
    Barrier empty;
  };

  struct SharedStorage {
    Mainloop::Tiles tiles;
    float4 probs[2][4][kBlockM / 8][kWarpSize];
    Mainloop::Control control;
    Handoff handoffs[2][4];

    __device__ void init() {
      control.init(kBackwardConsumerWarps);
      for (int i = 0; i < 8; ++i) {
        handoffs[i / 4][i % 4].full.init(kWarpSize);
        handoffs[i / 4][i % 4].empty.init(kWarpSize);
      }
    }
  };

  template <bool kGradK>
  static __device__ __forceinline__ void consume_for(const BackwardParams& params, SharedStorage& shared,
                                                     int warp) {
    const Attention& op = params.op.forward;
    auto& control = shared.control;
    auto& resident = kGradK ? shared.tiles.v : shared.tiles.k;
    PipelineState<Mainloop::kStages> pipe;
    PipelineState<2> handoff_pipe;
    for (uint32_t phase = 0;; phase ^= 1) {
      control.kv_full.wait(phase);
      const WorkTile work = control.work;
      const RowBlock& block = work.block;
      if (block.seqlen == 0) return;
      const int key = block.index * kBlockN + warp * kWarpRows;
      float acc[kHeadDim / 2] = {};
      auto steps = Mainloop::steps_of(params, work);
#pragma unroll 1
      do {
        const auto& q = shared.tiles.q[pipe.stage];
        const auto& grad_out = shared.tiles.grad_out[pipe.stage];
        Handoff& handoff = shared.handoffs[handoff_pipe.stage][warp];
        auto& shared_probs = shared.probs[handoff_pipe.stage][warp];
        float scores[kBlockM / 2];
        control.full[pipe.stage].wait(pipe.phase);
        Mainloop::issue_biased_gemm<kGradK>(scores, shared.tiles, control, pipe.stage, 0);
        if constexpr (kGradK) {
          float probs[kBlockM / 2];
          handoff.full.wait(handoff_pipe.phase);
#pragma unroll
          for (int i = 0; i < kBlockM / 2; i += 4)
            *reinterpret_cast<float4*>(probs + i) = shared_probs[i / 4][WarpTeam::lane()];
          handoff.empty.arrive();
          wait_gemm<0>(scores);
          Mainloop::softmax_backward(scores, probs);
        } else {
          handoff.empty.wait(handoff_pipe.phase ^ 1);
          wait_gemm<0>(scores);
          Mainloop::recompute_softmax(scores, op, key, steps.step.query, block.seqlen);
#pragma unroll
          for (int i = 0; i < kBlockM / 2; i += 4)
            shared_probs[i / 4][WarpTeam::lane()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
          handoff.full.arrive();
        }
        handoff_pipe.advance();
        uint32_t operand[kBlockM / 4];
        narrow(scores, operand);
        gemm_rs(acc, operand, (kGradK ? q : grad_out).mn_major());
        wait_gemm<0>(acc);
        release(control.empty[pipe.stage]);
        pipe.advance();
      } while (steps.advance());

      const float inv_scale = kGradK ? 1.0F : params.inv_scale;
#pragma unroll
      for (float& value : acc) value *= inv_scale;
      // Only this warp's MMAs read these rows of the resident tile, so they can be reused as its staging
      // buffer.
      auto& staging =
          *reinterpret_cast<StagingBuffer<1>*>(resident.boxes[0] + warp * kWarpRows * kBoxRowBytes);
      staging.store_grad_kv(acc, params, kGradK ? params.grad_k : params.grad_v,
                            kGradK ? params.op.grad_k : params.op.grad_v, work, key);
      cute::tma_store_fence();
      control.kv_empty.arrive();
    }
  }

  static __device__ void produce(const BackwardParams& params, SharedStorage& shared) {
    Mainloop::produce(params, shared.tiles, shared.control);
  }

  static __device__ __forceinline__ void consume(const BackwardParams& params, SharedStorage& shared) {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    warp < 4 ? consume_for<false>(params, shared, warp) : consume_for<true>(params, shared, warp - 4);
  }
};

__global__ void __launch_bounds__(kBackwardThreads, 1)
    attention_grad_kv_hdim256(const __grid_constant__ BackwardParams params) {
  backward_kernel_body<GradKvHdim256>(params);
}

}  // namespace

void run_grad_kv_hdim256(const BackwardParams& params, const Gpu& gpu) {
  launch(gpu, attention_grad_kv_hdim256, backward_grid<GradKvHdim256>(gpu), params);
}

}  // namespace tigon::sm90
