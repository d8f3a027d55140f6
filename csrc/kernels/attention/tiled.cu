#include "kernels/attention/tiled.cuh"

#include "core/access.h"

namespace tigon {
namespace {

constexpr int kLanesPerHead = 8;

__global__ void __launch_bounds__(kLoopThreads)
    attention_backward_preprocess(AttentionPreprocess op, Matrix grad_out, int heads) {
  wait_for_previous_kernel();
  const int64_t index = global_thread() / kLanesPerHead;
  const int64_t token = index / heads;
  const int head = static_cast<int>(index % heads);
  const int lane = threadIdx.x % kLanesPerHead;
  const int head_dim = token < op.out.rows ? static_cast<int>(op.head_dim) : 0;
  float sum = 0.0F;
  for (int col = head * head_dim + lane * 8; col < (head + 1) * head_dim; col += kLanesPerHead * 8) {
    const auto out = TunedAccess::load(op.out, token, col);
    const auto grad = TunedAccess::load(grad_out, token, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += out[i] * grad[i];
  }
  for (int col = head * head_dim + lane * 4; col < (head + 1) * head_dim; col += kLanesPerHead * 4) {
    for (int zeroed = col; zeroed < op.accumulators.cols; zeroed += heads * head_dim)
      Access<float, 4>::store(op.accumulators, token, zeroed, {});
  }
  sum = WarpTeam::sum(sum, kLanesPerHead);
  if (head_dim > 0 && lane == 0) op.deltas[head * op.out.rows + token] = sum;
}

int64_t semaphore_count(const TiledAttentionBackward& op, BackwardTiling tiling) {
  if (!op.deterministic || op.grad_q.dtype != DType::f32) return 0;
  const int block_n = backward_block_n(op.forward.head_dim);
  const int64_t query_blocks = TileScheduler::max_blocks(op.forward, block_n) * block_n / tiling.block_m;
  return query_blocks * op.forward.heads() * tiling.grad_q_warps;
}

int64_t scheduler_words(const Attention& op) {
  return TileScheduler::scratch_words(op, backward_block_n(op.head_dim));
}

}  // namespace

bool tiled_attention_supports(const Attention& op) {
  return op.q.dtype == DType::bf16 && op.q.rows > 0 && op.head_dim % 8 == 0 && op.scale > 0.0F &&
         all_aligned({op.q, op.k, op.v}, 8);
}

int balanced_splits(const Attention& op, int64_t max_seqlen, int min_splits, const Gpu& gpu) {
  const int block_n = backward_block_n(op.head_dim);
  // The total number of steps is at least that of the longest sequence plus that of the others at their mean
  // length.
  const auto steps = [&](double blocks) { return op.causal ? blocks * (blocks + 1) / 2 : blocks * blocks; };
  const double longest_blocks = static_cast<double>(ceil_div(max_seqlen, block_n));
  const double others = static_cast<double>(larger<int64_t>(op.num_seqs - 1, 1));
  const double mean_blocks = static_cast<double>(op.q.rows - max_seqlen) / others / block_n;
  const double steps_per_sm = static_cast<double>(op.heads()) *
                              (steps(longest_blocks) + others * steps(mean_blocks)) / gpu.multiprocessors;
  const int gqa_group = static_cast<int>(op.heads() / op.kv_heads());
  // A split adds atomics to k's and v's gradients, which cost more than a slightly late finish.
  constexpr double kTolerance = 1.3;
  int splits = min_splits;
  while (splits < gqa_group &&
         (gqa_group % splits != 0 || longest_blocks * gqa_group / splits > kTolerance * steps_per_sm))
    ++splits;
  return splits;
}

void run(const AttentionPreprocess& op, const Matrix& grad_out, const Gpu& gpu) {
  const int heads = static_cast<int>(op.out.cols / op.head_dim);
  launch(gpu, attention_backward_preprocess, loop_grid(op.out.rows * heads * kLanesPerHead), op, grad_out,
         heads);
}

int64_t backward_scratch_size(const TiledAttentionBackward& op, BackwardTiling tiling) {
  return scheduler_words(op.forward) + semaphore_count(op, tiling);
}

BackwardPlan prepare_backward(const TiledAttentionBackward& op, BackwardTiling tiling, const Gpu& gpu) {
  const Attention& forward = op.forward;
  const int heads = static_cast<int>(forward.heads());
  const int tiles_per_block = static_cast<int>(forward.kv_heads()) * op.splits;
  int32_t* semaphores = op.scratch + scheduler_words(forward);
  if (const int64_t count = semaphore_count(op, tiling); count > 0)
    check(cudaMemsetAsync(semaphores, 0, count * sizeof(int32_t), stream_of(gpu)));
  return {.scheduler = TileScheduler(forward, backward_block_n(forward.head_dim), tiles_per_block, op.scratch,
                                     gpu, TileScheduler::Rows::keys),
          .deltas = op.deltas,
          .semaphores = semaphores,
          .heads = heads,
          .heads_per_split = heads / tiles_per_block};
}

}  // namespace tigon
