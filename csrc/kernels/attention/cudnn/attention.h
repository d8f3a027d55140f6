// Attention on cuDNN's kernels, for bf16 heads of a multiple of 8. Lengths stay on the device, and
// one plan serves a bucket of token and sample counts. cuDNN accumulates grad_q in the order that its blocks
// finish, so the last bits vary between runs.
#pragma once

#include <bit>

#include "kernels/attention/attention.h"
#include "kernels/attention/cudnn/plan.h"

namespace tigon {

// For other head sizes, the backward pass takes time, and for some also workspace, in proportion to the
// bucket's samples times its tokens.
constexpr int64_t kCudnnBackwardHeadAlignment = 64;

// The tokens that a plan is made for. The backward pass's workspace grows with them, so the steps stop
// doubling.
constexpr int64_t cudnn_token_bucket(int64_t tokens) {
  constexpr int64_t kSmallest = 1024;
  constexpr int64_t kLargestStep = 4096;
  if (tokens > kLargestStep) return round_up(tokens, kLargestStep);
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(larger(tokens, kSmallest))));
}

// These return null if cuDNN cannot run the operation in a workspace that is linear in the tokens.
const CudnnPlan* cudnn_plan(const Attention& op, const Gpu& gpu);
// Each gradient must have the stride of its tensor. Under GQA, the workspace grows with those of k and v.
const CudnnPlan* cudnn_plan(const AttentionBackward& op, const Gpu& gpu);

int64_t scratch_bytes(const CudnnPlan& plan);

template <class Op>
struct OnCudnn {
  Op op;
  const CudnnPlan* plan;
  uint8_t* scratch;
};
void run(const OnCudnn<Attention>& call, const Gpu& gpu);
void run(const OnCudnn<AttentionBackward>& call, const Gpu& gpu);

// Copies each head to one of another size, cutting it short or padding it with zeros.
struct ResizeHeads {
  Matrix from;  // [T, H d] aligned and 16-bit, with d a multiple of 8
  Matrix to;    // [T, H d'] likewise
  int64_t heads;
};
void run(const ResizeHeads& op, const Gpu& gpu);

}  // namespace tigon
