// Chooses a plan's bucket, and converts cu_seqlens and lse to the forms that cuDNN takes.
#include <bit>

#include "core/access.h"
#include "core/launch.cuh"
#include "kernels/attention/cudnn/attention.h"

namespace tigon {
namespace {

// Each empty sample in the bucket costs a few blocks that exit at once.
int64_t sample_bucket(int64_t samples) { return std::bit_ceil(larger<uint64_t>(samples, 32)); }

const CudnnPlan* plan_for(const Attention& op, bool backward, const Gpu& gpu) {
  if (!all_aligned({op.q, op.k, op.v, op.out}, 8)) return nullptr;
  CudnnShape shape{.architecture = gpu.architecture,
                   .backward = backward,
                   .causal = op.causal,
                   .scale = op.scale,
                   .num_seqs = sample_bucket(op.num_seqs),
                   .tokens = cudnn_token_bucket(op.q.rows),
                   .heads = op.heads(),
                   .kv_heads = op.kv_heads(),
                   .head_dim = op.head_dim,
                   .strides = {op.q.stride, op.k.stride, op.v.stride, op.out.stride, op.heads()}};
  check(cudaGetDevice(&shape.device));
  const CudnnPlan* plan = CudnnPlan::find(shape);
  if (plan == nullptr) return nullptr;
  // Three fp32 gradients are expected. Some of cuDNN's kernels would store every score instead.
  constexpr int64_t kSlackBytes = 64 << 20;
  const int64_t linear_bytes = 8 * size_of(DType::f32) * shape.tokens * op.q.stride;
  return plan->workspace_bytes() <= linear_bytes + kSlackBytes ? plan : nullptr;
}

// Where each part of the scratch buffer begins. The ragged offsets come first.
struct ScratchLayout {
  int64_t offsets_bytes;  // for one tensor
  int64_t lengths;
  int64_t lse;
  int64_t workspace;

  explicit ScratchLayout(const CudnnShape& shape)
      : offsets_bytes(aligned((shape.num_seqs + 1) * sizeof(int64_t))),
        lengths(kRaggedCount * offsets_bytes),
        lse(lengths + aligned(shape.num_seqs * sizeof(int32_t))),
        workspace(lse + aligned(shape.tokens * shape.heads * sizeof(float))) {}

  static int64_t aligned(int64_t bytes) { return round_up(bytes, int64_t{256}); }
};

// One warp lists the samples that have tokens, and fills the bucket with empty ones. Before version 9.25,
// cuDNN takes empty samples only in that position.
__global__ void write_ragged_offsets(const int32_t* cu_seqlens, int64_t num_seqs, CudnnShape shape,
                                     CudnnBuffers buffers) {
  const auto write = [&](int64_t place, int64_t first_token, int32_t length) {
#pragma unroll
    for (int ragged = 0; ragged < kRaggedCount; ++ragged)
      buffers.offsets[ragged][place] = first_token * shape.strides[ragged];
    if (place < shape.num_seqs) buffers.lengths[place] = length;
  };
  const int lane = WarpTeam::lane();
  int64_t listed = 0;
  for (int64_t first = 0; first < num_seqs; first += kWarpSize) {
    const int32_t begin = cu_seqlens[smaller(first + lane, num_seqs)];
    const int32_t length = cu_seqlens[smaller(first + lane + 1, num_seqs)] - begin;
    const unsigned have_tokens = __ballot_sync(kAllLanes, length > 0);
    if (length > 0) write(listed + __popc(have_tokens & ((1U << lane) - 1)), begin, length);
    listed += __popc(have_tokens);
  }
  for (int64_t place = listed + lane; place <= shape.num_seqs; place += kWarpSize)
    write(place, cu_seqlens[num_seqs], 0);
}

CudnnBuffers prepare(const Attention& op, const CudnnShape& shape, uint8_t* scratch, const Gpu& gpu) {
  const ScratchLayout layout(shape);
  CudnnBuffers buffers{.tensors = {op.q.data, op.k.data, op.v.data, op.out.data, scratch + layout.lse},
                       .lengths = reinterpret_cast<int32_t*>(scratch + layout.lengths),
                       .workspace = scratch + layout.workspace};
  for (int ragged = 0; ragged < kRaggedCount; ++ragged)
    buffers.offsets[ragged] = reinterpret_cast<int64_t*>(scratch + ragged * layout.offsets_bytes);
  launch(gpu, write_ragged_offsets, {1, kWarpSize}, op.cu_seqlens, op.num_seqs, shape, buffers);
  return buffers;
}

struct TransposedElement {
  const float* from;
  float* to;
  int64_t rows;
  int64_t cols;

  __device__ void operator()(int64_t row, int64_t col) const {
    to[row * cols + col] = from[col * rows + row];
  }
};

// `to` is [rows, cols]. cuDNN's lse is [T, H], since the stride of our [H, T] would tie a plan to one T.
void transpose(const void* from, void* to, int64_t rows, int64_t cols, const Gpu& gpu) {
  for_each_pack<1>(gpu, rows, cols,
                   TransposedElement{static_cast<const float*>(from), static_cast<float*>(to), rows, cols});
}

struct ResizedPack {
  Matrix from;
  Matrix to;
  int from_size;
  int to_size;

  __device__ void operator()(int64_t row, int col) const {
    const int head = col / to_size;
    const int element = col % to_size;
    uint4 pack{};
    if (element < from_size)
      pack = *reinterpret_cast<const uint4*>(from.at<uint16_t>(row, head * from_size + element));
    store_vectorized(to.at<uint16_t>(row, col), pack);
  }
};

}  // namespace

const CudnnPlan* cudnn_plan(const Attention& op, const Gpu& gpu) { return plan_for(op, false, gpu); }

const CudnnPlan* cudnn_plan(const AttentionBackward& op, const Gpu& gpu) {
  const bool is_aligned = all_aligned({op.grad_out, op.grad_q, op.grad_k, op.grad_v}, 8);
  return is_aligned ? plan_for(op.forward, true, gpu) : nullptr;
}

int64_t scratch_bytes(const CudnnPlan& plan) {
  return ScratchLayout(plan.shape()).workspace + plan.workspace_bytes();
}

void run(const OnCudnn<Attention>& call, const Gpu& gpu) {
  const Attention& op = call.op;
  const CudnnBuffers buffers = prepare(op, call.plan->shape(), call.scratch, gpu);
  call.plan->execute(buffers, gpu.stream);
  transpose(buffers.tensors[kRaggedLse], op.lse, op.heads(), op.q.rows, gpu);
}

void run(const OnCudnn<AttentionBackward>& call, const Gpu& gpu) {
  const AttentionBackward& op = call.op;
  CudnnBuffers buffers = prepare(op.forward, call.plan->shape(), call.scratch, gpu);
  buffers.gradients = {op.grad_q.data, op.grad_k.data, op.grad_v.data, op.grad_out.data};
  transpose(op.forward.lse, buffers.tensors[kRaggedLse], op.forward.q.rows, op.forward.heads(), gpu);
  call.plan->execute(buffers, gpu.stream);
}

void run(const ResizeHeads& op, const Gpu& gpu) {
  const auto size = [&](const Matrix& matrix) { return static_cast<int>(matrix.cols / op.heads); };
  for_each_pack<8>(gpu, op.to.rows, op.to.cols, ResizedPack{op.from, op.to, size(op.from), size(op.to)});
}

}  // namespace tigon
