// The chunkwise form of the gated delta rule in delta.h, on tensor cores, for bf16 heads of dimension 128.
//
// For one head and chunk, let S be the incoming state and c the cumulative sum of g. For j <= i,
//   E[i, j] = exp(c[i] - c[j]) beta[j],   P = E * QK',   N = inverse(I + strictly lower part of E * KK').
// P holds the intra-chunk attention scores, and N is the triangular inverse of the UT transform. With decay =
// exp(c) and write[j] = E[last, j], which both scale rows,
//   Vnew = N (V - decay K S),   O = decay Q S + P Vnew,   S <- decay[last] S + K' (write Vnew).
// No exponent is positive and nothing is divided by a gate, so any decay and any beta are safe.
//
// GEMMs take bf16 and accumulate in fp32. States are carried in fp32, and N is computed in fp32. All matrices
// except the gates are bf16, and their rows are aligned to 16 bytes.
#pragma once

#include "kernels/delta/delta.h"

namespace tigon {

constexpr int kChunkedDeltaHeadDim = 128;
constexpr int64_t kDeltaFactorsBytes = 11520;  // P, N and the gates of one head and chunk

// The tensors that the forward pass saves for the backward pass.
struct DeltaSaved {
  void* factors;  // [capacity, H] entries of kDeltaFactorsBytes
  Matrix v_new;   // [T, H V]
  Matrix states;  // [T / kChunkRows H V, K], contiguous: S' at the chunk boundaries
};

struct ChunkedDeltaRule {
  DeltaInputs inputs;
  Matrix o;  // [T, H V] out, optional
  // [num_seqs, H, K, V] out, optional: each sequence's final state. That of an empty sequence is not written.
  float* states;
  DeltaSaved saved;  // out. Only `factors` is required if no backward pass follows.
};
void run(const ChunkedDeltaRule& op, const Gpu& gpu);

struct ChunkedDeltaRuleBackward {
  DeltaInputs inputs;
  DeltaSaved saved;
  Matrix grad_o;       // [T, H V]
  Matrix grad_qkv;     // [T, C] out
  Matrix grad_gates;   // [T, 2H] fp32 out: the gradient of [log(beta) | g]
  Matrix grad_states;  // scratch, with the layout of saved.states
};
void run(const ChunkedDeltaRuleBackward& op, const Gpu& gpu);

// `run` calls the pair that core/kernel_table.h chooses. Both pairs give bitwise identical results.
namespace delta {
void run_sm80(const ChunkedDeltaRule& op, const Gpu& gpu);
void run_sm80(const ChunkedDeltaRuleBackward& op, const Gpu& gpu);
void run_sm90(const ChunkedDeltaRule& op, const Gpu& gpu);
void run_sm90(const ChunkedDeltaRuleBackward& op, const Gpu& gpu);
}  // namespace delta

}  // namespace tigon
