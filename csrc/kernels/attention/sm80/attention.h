// FlashAttention for every GPU from sm_80 on, with mma.sync and cp.async in 99 KiB of shared memory. tiled.h
// has the contract.
#pragma once

#include "kernels/attention/tiled.h"

namespace tigon {

// Larger heads leave a warp registers for only 16 rows, and PyTorch's kernels are then faster.
constexpr int64_t kMaxSm80HeadDim = 128;

struct Sm80Attention : TiledAttention {};
int64_t scratch_size(const Sm80Attention& op);
void run(const Sm80Attention& op, const Gpu& gpu);

struct Sm80AttentionBackward : TiledAttentionBackward {};
// Returns whether PyTorch's backward pass is faster. On an H100 with heads of 128, it is slower at 8,192
// tokens and faster at 32,768.
inline bool torch_backward_beats_sm80(int64_t head_dim, int64_t max_seqlen) {
  return head_dim > 80 && max_seqlen > 16384;
}
int sm80_splits(const Attention& op, int64_t max_seqlen, const Gpu& gpu);
int64_t scratch_size(const Sm80AttentionBackward& op);
void run(const Sm80AttentionBackward& op, const Gpu& gpu);

}  // namespace tigon
