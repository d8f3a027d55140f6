// The backward pass for head dimensions up to 128. Each consumer warpgroup owns 64 of the block's 128 keys.
// dQ needs dS from both warpgroups, so its GEMM runs one step late. The warpgroups can then drift apart, and
// one's softmax overlaps with the other's GEMMs.
#include "kernels/attention/sm90/backward.cuh"

#include "core/access.h"

namespace tigon {
namespace {

using namespace sm90;

template <int kHeadDim>
struct Backward {
  static constexpr int kStages = kHeadDim == 64 ? 2 : 3;
  using Mainloop = BackwardMainloop<kHeadDim, kStages>;
  using Step = typename Mainloop::Step;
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
      const auto add_grad_q = [&](const float(&grad_q)[32], Step step) {
        release(shared.grad_scores_empty[read_pipe.stage]);
        read_pipe.advance();
        const int token = block.seq_start + step.query + (kSplitsGradQRows ? warp : warp % 4) * kWarpRows;
        Mainloop::add_in_order(params, block, step, warp, [&] {
          shared.staging[warp].add(grad_q, params.grad_q, kSplitsGradQRows ? 0 : 64 * warpgroup, token,
                                   step.head, op.head_dim);
        });
      };
      const auto run_step = [&](Step step, auto has_previous, Step previous) {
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

      typename Mainloop::StepIterator steps(params, work);
      Step previous = steps.step;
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

constexpr int kLanesPerHead = 8;

// Computes delta = rowsum(out * grad_out), and zeroes the gradients that the main kernel accumulates into.
__global__ void __launch_bounds__(kLoopThreads)
    attention_backward_preprocess(Sm90AttentionBackward op, float* deltas, int heads) {
  wait_for_previous_kernel();
  const Attention& forward = op.forward;
  const int64_t index = global_thread() / kLanesPerHead;
  const int64_t token = index / heads;
  const int head = static_cast<int>(index % heads);
  const int lane = threadIdx.x % kLanesPerHead;
  const int head_dim = token < forward.q.rows ? static_cast<int>(forward.head_dim) : 0;
  float sum = 0.0F;
  for (int col = head * head_dim + lane * 8; col < (head + 1) * head_dim; col += kLanesPerHead * 8) {
    const auto out = TunedAccess::load(forward.out, token, col);
    const auto grad = TunedAccess::load(op.grad_out, token, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += out[i] * grad[i];
  }
  for (int col = head * head_dim + lane * 4; col < (head + 1) * head_dim; col += kLanesPerHead * 4) {
    if (op.grad_q.dtype == DType::f32) Access<float, 4>::store(op.grad_q, token, col, {});
    if (op.splits == 1 || col >= op.grad_k.cols) continue;
    Access<float, 4>::store(op.grad_k, token, col, {});
    Access<float, 4>::store(op.grad_v, token, col, {});
  }
  sum = WarpTeam::sum(sum, kLanesPerHead);
  if (head_dim > 0 && lane == 0) deltas[head * forward.q.rows + token] = sum;
}

int block_n_for(const Attention& op) {
  return with_padded_head_dim(op.head_dim, [](int padded_dim) { return backward_block_n(padded_dim); });
}
int block_m_for(const Attention& op) {
  return with_padded_head_dim(op.head_dim, [](int padded_dim) { return backward_block_m(padded_dim); });
}

int64_t semaphore_count(const Sm90AttentionBackward& op) {
  const Attention& forward = op.forward;
  const int64_t blocks =
      TileScheduler::max_blocks(forward, block_n_for(forward)) * block_n_for(forward) / block_m_for(forward);
  return op.deterministic && accumulates_grad_q(forward) ? blocks * forward.heads() * kBackwardConsumerWarps
                                                         : 0;
}

}  // namespace

int balanced_splits(const Attention& op, int64_t max_seqlen, const Gpu& gpu) {
  // The total number of steps is at least that of the longest sequence plus that of the others at their mean
  // length.
  const auto steps = [&](double blocks) { return op.causal ? blocks * (blocks + 1) / 2 : blocks * blocks; };
  const double longest_blocks = static_cast<double>(ceil_div(max_seqlen, block_n_for(op)));
  const double others = static_cast<double>(larger<int64_t>(op.num_seqs - 1, 1));
  const double mean_blocks = static_cast<double>(op.q.rows - max_seqlen) / others / block_n_for(op);
  const double steps_per_sm = static_cast<double>(op.heads()) *
                              (steps(longest_blocks) + others * steps(mean_blocks)) / gpu.multiprocessors;
  const int gqa_group = static_cast<int>(op.heads() / op.kv_heads());
  int splits = 1;
  while (splits < gqa_group &&
         (gqa_group % splits != 0 || longest_blocks * gqa_group / splits > 1.05 * steps_per_sm))
    ++splits;
  return splits;
}

int64_t scratch_size(const Sm90AttentionBackward& op) {
  return TileScheduler::scratch_words(op.forward, block_n_for(op.forward)) +
         op.forward.heads() * op.forward.q.rows + semaphore_count(op);
}

void run(const Sm90AttentionBackward& op, const Gpu& gpu) {
  const Attention& forward = op.forward;
  const int heads = static_cast<int>(forward.heads());
  const int tiles_per_block = static_cast<int>(forward.kv_heads()) * op.splits;
  const int64_t head_dim = forward.head_dim;
  auto* deltas =
      reinterpret_cast<float*>(op.scratch + TileScheduler::scratch_words(forward, block_n_for(forward)));
  auto* semaphores = reinterpret_cast<int32_t*>(deltas + heads * forward.q.rows);
  if (semaphore_count(op) > 0)
    check(cudaMemsetAsync(semaphores, 0, semaphore_count(op) * sizeof(int32_t), stream_of(gpu)));
  launch(gpu, attention_backward_preprocess,
         {.blocks = dim3(ceil_div(forward.q.rows * heads * kLanesPerHead, kLoopThreads)),
          .threads = kLoopThreads,
          .programmatic_launch = true},
         op, deltas, heads);
  const BackwardParams params{
      .q = head_tensor_map(forward.q, head_dim, block_m_for(forward)),
      .k = head_tensor_map(forward.k, head_dim, block_n_for(forward)),
      .v = head_tensor_map(forward.v, head_dim, block_n_for(forward)),
      .grad_out = head_tensor_map(op.grad_out, head_dim, block_m_for(forward)),
      .grad_q = head_tensor_map(op.grad_q, head_dim, kWarpRows),
      .grad_k = head_tensor_map(op.grad_k, head_dim, kWarpRows),
      .grad_v = head_tensor_map(op.grad_v, head_dim, kWarpRows),
      .op = op,
      .scheduler = TileScheduler(forward, block_n_for(forward), tiles_per_block, op.scratch, gpu),
      .deltas = deltas,
      .semaphores = semaphores,
      .heads = heads,
      .heads_per_split = heads / tiles_per_block,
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
