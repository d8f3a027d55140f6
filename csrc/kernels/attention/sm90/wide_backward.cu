// grad_k and grad_v for heads wider than 128. A warpgroup's registers hold only one gradient of 64 keys, so
// the two divide the jobs instead: the first makes the probabilities and grad_v, and passes the probabilities
// to the second, which makes the scores' gradient and grad_k. sm90_wide_grad_q.cu has the rest.
#include "kernels/attention/sm90/backward.cuh"

namespace tigon::sm90 {
namespace {

struct WideBackward {
  static constexpr int kWidth = 256;
  static constexpr int kStages = 2;
  using Inputs = BackwardInputs<kWidth, kStages>;
  static constexpr int kKeys = Inputs::kKeys;
  static constexpr int kQueries = Inputs::kQueries;

  // From a warp of the first warpgroup to the same warp of the second.
  struct Handover {
    Barrier full;
    Barrier empty;
  };

  struct Shared {
    Inputs::Tiles tiles;
    float4 probabilities[2][4][kQueries / 8][kWarpSize];
    Inputs::Control control;
    Handover handovers[2][4];

    __device__ void init() {
      control.init();
      for (int i = 0; i < 8; ++i) {
        handovers[i / 4][i % 4].full.init(kWarpSize);
        handovers[i / 4][i % 4].empty.init(kWarpSize);
      }
    }
  };

  template <bool kSecond>
  static __device__ __forceinline__ void work(const BackwardArguments& arguments, Shared& shared, int warp) {
    const Attention& op = arguments.op.forward;
    auto& control = shared.control;
    auto& own = kSecond ? shared.tiles.v : shared.tiles.k;
    PipelineState<kStages> cursor;
    PipelineState<2> passed;
    for (uint32_t phase = 0;; phase ^= 1) {
      control.keys_full.wait(phase);
      const Ticket ticket = control.ticket;
      const RowBlock& block = ticket.block;
      if (block.length == 0) return;
      const int key = block.index * kKeys + warp * kWarpRows;
      float sums[kWidth / 2] = {};
      Inputs::Walk walk(arguments, ticket);
#pragma unroll 1
      do {
        const auto& q = shared.tiles.q[cursor.stage];
        const auto& grad_out = shared.tiles.grad_out[cursor.stage];
        Handover& handover = shared.handovers[passed.stage][warp];
        auto& slots = shared.probabilities[passed.stage][warp];
        float scores[kQueries / 2];
        control.full[cursor.stage].wait(cursor.phase);
        start_product<kWidth>(scores, own.along_rows(), (kSecond ? grad_out : q).along_rows());
        if constexpr (kSecond) {
          float probabilities[kQueries / 2];
          handover.full.wait(passed.phase);
#pragma unroll
          for (int i = 0; i < kQueries / 2; i += 4)
            *reinterpret_cast<float4*>(probabilities + i) = slots[i / 4][WarpTeam::lane()];
          handover.empty.arrive();
          finish<0>(scores);
          Inputs::differentiate(scores, probabilities, control.deltas[cursor.stage]);
        } else {
          handover.empty.wait(passed.phase ^ 1);
          finish<0>(scores);
          Inputs::exponentiate(scores, op, control.shifts[cursor.stage], key, walk.step.query, block.length);
#pragma unroll
          for (int i = 0; i < kQueries / 2; i += 4)
            slots[i / 4][WarpTeam::lane()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
          handover.full.arrive();
        }
        passed.advance();
        uint32_t rounded[kQueries / 4];
        narrow(scores, rounded);
        start_adding(sums, rounded, (kSecond ? q : grad_out).down_rows());
        finish<0>(sums);
        release(control.empty[cursor.stage]);
        cursor.advance();
      } while (walk.advance());

      const float unscale = kSecond ? 1.0F : 1.0F / op.scale;
#pragma unroll
      for (float& sum : sums) sum *= unscale;
      // Only this warp's products read these rows of its tile, so they can be its way out.
      auto& outgoing = *reinterpret_cast<Outgoing<1>*>(own.boxes[0] + warp * kWarpRows * kBoxRowBytes);
      outgoing.deliver(sums, arguments, kSecond ? arguments.grad_k : arguments.grad_v,
                       kSecond ? arguments.op.grad_k : arguments.op.grad_v, ticket, key);
      cute::tma_store_fence();
      outgoing.await();
      control.keys_empty.arrive();
    }
  }

  static __device__ void produce(const BackwardArguments& arguments, Shared& shared) {
    Inputs::produce(arguments, shared.tiles, shared.control);
  }

  static __device__ __forceinline__ void consume(const BackwardArguments& arguments, Shared& shared) {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    warp < 4 ? work<false>(arguments, shared, warp) : work<true>(arguments, shared, warp - 4);
  }
};

__global__ void __launch_bounds__(kBackwardThreads, 1)
    wide_attention_backward(const __grid_constant__ BackwardArguments arguments) {
  run_backward<WideBackward>(arguments);
}

}  // namespace

void run_wide_backward(const BackwardArguments& arguments, const Gpu& gpu) {
  launch(gpu, wide_attention_backward, backward_grid<WideBackward>(gpu), arguments);
}

}  // namespace tigon::sm90
