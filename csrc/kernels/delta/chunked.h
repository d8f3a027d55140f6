// The recurrence of delta.h on tensor cores, a chunk at a time, for bf16 heads of size 128.
//
// For one head and chunk, let S be the state that enters, c the running sum of g, and for j <= i
//   E[i, j] = exp(c[i] - c[j]) beta[j],   P = E * QK',   N = inverse of I + (E * KK' below its diagonal).
// With kept = exp(c), and written[j] = E[last, j], which both scale rows,
//   W = N (V - kept K S),   O = kept Q S + P W,   S <- kept[last] S + K' (written W).
// No exponent is positive and nothing is divided by a gate, so any decay and any beta are safe.
//
// Products take bf16 and add up in fp32. States are carried in fp32, and N is found in fp32.
// Matrices are bf16, apart from the gates', and their rows start on 16 bytes.
#pragma once

#include "kernels/delta/delta.h"

namespace tigon {

constexpr int kChunkedDeltaSize = 128;
constexpr int64_t kDeltaRecordBytes = 11520;  // P, N and the scales of one head and chunk

// What the backward pass needs of the forward one.
struct DeltaNotes {
  void* records;  // slots H kDeltaRecordBytes
  Matrix errors;  // [T, H V]: W
  Matrix states;  // [T / kChunkRows H V, K]: S' at the seams
};

struct ChunkedDeltaRule {
  DeltaInputs inputs;
  Matrix o;          // [T, H V] out, optional
  float* states;     // [samples, H, K, V] out, optional: each sample's last. An empty sample's is left alone.
  DeltaNotes notes;  // out. Without a backward pass, all but the records are optional.
};
void run(const ChunkedDeltaRule& op, const Gpu& gpu);

struct ChunkedDeltaRuleBackward {
  DeltaInputs inputs;
  DeltaNotes notes;
  Matrix grad_o;       // [T, H V]
  Matrix grad_mixed;   // [T, C] out
  Matrix grad_gates;   // [T, 2H] fp32 out: of [log(beta) | g]
  Matrix grad_states;  // scratch, shaped as the notes' states
};
void run(const ChunkedDeltaRuleBackward& op, const Gpu& gpu);

// `run` takes one of these, as core/kernel_table.h chooses. They give the same bits.
namespace delta {
void run_sm80(const ChunkedDeltaRule& op, const Gpu& gpu);
void run_sm80(const ChunkedDeltaRuleBackward& op, const Gpu& gpu);
void run_sm90(const ChunkedDeltaRule& op, const Gpu& gpu);
void run_sm90(const ChunkedDeltaRuleBackward& op, const Gpu& gpu);
}  // namespace delta

}  // namespace tigon
