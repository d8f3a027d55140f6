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
int sm80_splits(const Attention& op, int64_t max_seqlen, const Gpu& gpu);
int64_t scratch_size(const Sm80AttentionBackward& op);
void run(const Sm80AttentionBackward& op, const Gpu& gpu);

}  // namespace tigon
