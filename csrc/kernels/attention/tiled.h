// The contract of the FlashAttention kernels in sm80/ and sm90/. They take aligned bf16, and head dimensions
// that are multiples of 8. One launch serves any mix of sequence lengths, and cu_seqlens stays on the device.
// As in FlashAttention, P and dS are rounded to bf16 before their GEMMs.
#pragma once

#include "kernels/attention/attention.h"

namespace tigon {

bool tiled_attention_supports(const Attention& op);

struct TiledAttention {
  Attention attention;
  int32_t* scratch;
};

// The pass that precedes the backward kernel. It computes deltas = rowsum(out * grad_out) over each head, and
// zeroes the gradients that are accumulated in fp32.
struct AttentionPreprocess {
  Matrix out;  // [Q, H d]
  int64_t head_dim;
  float* deltas;        // [H, Q] out
  Matrix accumulators;  // [Q, a multiple of d] fp32 out
};
void run(const AttentionPreprocess& op, const Matrix& grad_out, const Gpu& gpu);

// Key blocks add their contributions to grad_q in the order in which they finish, so its last bits vary
// between runs. `deterministic` makes them add in a fixed order.
struct TiledAttentionBackward {
  Attention forward;
  Matrix grad_out;
  const float* deltas;  // from AttentionPreprocess, which must also have zeroed the fp32 gradients
  bool deterministic;
  // The number of thread blocks that divide the query heads of one KV head. If it is above 1, grad_k and
  // grad_v must be fp32, and every token must have a query.
  int splits;
  Matrix grad_q;  // out; fp32 if accumulates_grad_q(forward)
  Matrix grad_k;  // out
  Matrix grad_v;  // out
  int32_t* scratch;
};
// Returns whether grad_q is accumulated in global memory. Larger heads compute it in a separate kernel.
inline bool accumulates_grad_q(const Attention& op) { return op.head_dim <= 128; }
// Returns the fewest splits, from `min_splits` on, with which the longest sequence finishes not much later
// than the rest of the work.
int balanced_splits(const Attention& op, int64_t max_seqlen, int min_splits, const Gpu& gpu);

}  // namespace tigon
