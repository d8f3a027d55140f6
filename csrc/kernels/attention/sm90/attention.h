// Attention on Hopper's tensor cores, for aligned bf16 and head sizes that are multiples of 8. One launch
// serves any mix of lengths, which stay on the device. Probabilities and their gradients are rounded to bf16
// before their products, as in FlashAttention. Tiles run past a sample's end, where a probability of zero
// cancels every value except NaN and infinity.
#pragma once

#include "kernels/attention/attention.h"

namespace tigon {

bool suits_sm90(const Attention& op, const Gpu& gpu);

struct Sm90Attention {
  Attention attention;
  int32_t* scratch;
};
int64_t scratch_size(const Sm90Attention& op);
void run(const Sm90Attention& op, const Gpu& gpu);

// Blocks of keys add their shares of grad_q in the order they finish, so its last bits vary between runs,
// unless `deterministic` makes them take turns.
struct Sm90AttentionBackward {
  Attention forward;
  Matrix grad_out;
  bool deterministic;
  // How many blocks share the query heads of one key head. Above 1, grad_k and grad_v are fp32.
  int splits;
  Matrix grad_q;  // out; fp32 if it is added up
  Matrix grad_k;  // out, and the next
  Matrix grad_v;
  int32_t* scratch;
};
inline bool adds_up_grad_q(const Attention& op) { return op.head_size <= 128; }
// The fewest splits that let the longest sample finish with the rest.
int balanced_splits(const Attention& op, int64_t max_seqlen, const Gpu& gpu);
int64_t scratch_size(const Sm90AttentionBackward& op);
void run(const Sm90AttentionBackward& op, const Gpu& gpu);

}  // namespace tigon
