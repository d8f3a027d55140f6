// FlashAttention on Hopper, with wgmma and TMA. tiled.h has the contract. Tiles read past the end of a
// sequence, where a probability of zero cancels every value except NaN and infinity.
#pragma once

#include "kernels/attention/tiled.h"

namespace tigon {

struct Sm90Attention : TiledAttention {};
int64_t scratch_size(const Sm90Attention& op);
void run(const Sm90Attention& op, const Gpu& gpu);

struct Sm90AttentionBackward : TiledAttentionBackward {};
int64_t scratch_size(const Sm90AttentionBackward& op);
void run(const Sm90AttentionBackward& op, const Gpu& gpu);

}  // namespace tigon
