// Qwen3.5's gated delta rule (Gated DeltaNet), over sequences that are packed into T rows. There are G key
// heads of dimension K and H value heads of dimension V, and value head h reads key head h / (H / G). The
// convolution has C = 2 G K + H V channels.
//
// Each value head has a recurrent state S [K, V], which is zero at the start of a sequence. Each token does
//   S = exp(g) S,   v_new = v - S'k,   S += beta k v_new',   o = S'q.
//
// These kernels use no tensor cores; chunked.h has the chunkwise form that does. All arithmetic is fp32, and
// a Matrix may have any dtype unless one is given. No result depends on a row of another sequence.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int kMaxDeltaHeadDim = 256;
constexpr int kMaxConvTaps = 4;
constexpr int kChunkRows = 64;

struct DeltaShape {
  int key_heads;
  int head_k_dim;
  int value_heads;
  int head_v_dim;

  TIGON_INLINE int group() const { return value_heads / key_heads; }
  TIGON_INLINE int key_width() const { return key_heads * head_k_dim; }
  TIGON_INLINE int value_width() const { return value_heads * head_v_dim; }
  TIGON_INLINE int channels() const { return 2 * key_width() + value_width(); }
};

// A chunk is up to kChunkRows rows of one sequence. Only the last chunk of a sequence may be short.
struct alignas(16) Chunk {
  int first_row;
  int seq;
  int seq_start;
  int seq_end;

  TIGON_INLINE int rows() const {
    return seq_end - first_row < kChunkRows ? seq_end - first_row : kChunkRows;
  }
  TIGON_INLINE bool starts_sequence() const { return first_row == seq_start; }
  TIGON_INLINE bool ends_sequence() const { return seq_end - first_row <= kChunkRows; }
};

// The backward pass saves a state at each boundary between two chunks of one sequence. Every boundary follows
// a full chunk, so T rows have at most T / kChunkRows of them. This returns the unique index of the boundary
// that lies just before `row`.
TIGON_INLINE int64_t boundary_before(int row) { return row / kChunkRows - 1; }

struct Chunks {
  // cu_seqlens is [num_seqs + 1], from 0 to T. For DeltaStep it is null, and each row is one sequence.
  const int32_t* cu_seqlens;
  Chunk* table;         // [capacity], ordered by row. The entries from num_chunks on have no rows.
  int32_t* num_chunks;  // a single value
  int64_t capacity;
  int64_t num_seqs;

  static int64_t capacity_for(int64_t tokens, int64_t num_seqs) {
    return smaller(tokens, tokens / kChunkRows + num_seqs);
  }
};

struct BuildChunkTable {
  Chunks chunks;  // `table` and `num_chunks` are outputs.
};
TIGON_KERNEL(BuildChunkTable);

// Computes [q | k | v] = SiLU(causal depthwise convolution of x). Each head of q and k is then L2-normalized,
// with an epsilon of 1e-6 under the root, and q is also divided by sqrt(K).
struct DeltaConv {
  DeltaShape shape;
  Chunks chunks;
  Matrix x;           // [T, C]
  Matrix taps;        // [C, W], W <= kMaxConvTaps. The last tap multiplies the token itself.
  Matrix qkv;         // [T, C] out
  Matrix conv_state;  // [T C, W] in and out, only for DeltaStep: each sequence's last W inputs
};
TIGON_KERNEL(DeltaConv);

struct DeltaConvBackward {
  DeltaShape shape;
  Chunks chunks;
  Matrix x;
  Matrix taps;
  Matrix grad_qkv;  // [T, C]
  Matrix grad_x;    // [T, C] out
  Matrix partials;  // [capacity, C W] fp32 out, optional. Its column sums are the taps' gradient.
};
TIGON_KERNEL(DeltaConvBackward);

// Computes beta = sigmoid(b) and the log decay g = -exp(a_log) softplus(a + dt_bias).
struct DeltaGates {
  Matrix logits;   // [T, 2H]: [b | a]
  Matrix a_log;    // [1, H]
  Matrix dt_bias;  // [1, H]
  Matrix gates;    // [T, 2H] fp32 out: [beta | g]
};
TIGON_KERNEL(DeltaGates);

struct DeltaGatesBackward {
  Chunks chunks;
  Matrix logits;
  Matrix a_log;
  Matrix dt_bias;
  Matrix grad_gates;   // [T, 2H] fp32: the gradient of [log(beta) | g]
  Matrix grad_logits;  // [T, 2H] out
  Matrix partials;     // [capacity, 2H] fp32 out. Its column sums are the gradient of [a_log | dt_bias].
};
TIGON_KERNEL(DeltaGatesBackward);

// A gated RMSNorm over each head: y = weight * o / sqrt(mean(o^2) + eps) * SiLU(z), rounded once.
struct GatedNorm {
  DeltaShape shape;
  Chunks chunks;
  Matrix o;       // [T, H V]
  Matrix z;       // [T, H V]
  Matrix weight;  // [1, V]
  float eps;
  Matrix y;  // [T, H V] out; unused in the backward pass
};
TIGON_KERNEL(GatedNorm);

struct GatedNormBackward {
  GatedNorm forward;
  Matrix grad_y;
  Matrix grad_o;    // out
  Matrix grad_z;    // out
  Matrix partials;  // [capacity H, V] fp32 out. Its column sums are the weight's gradient.
};
TIGON_KERNEL(GatedNormBackward);

struct DeltaInputs {
  DeltaShape shape;
  Chunks chunks;
  Matrix qkv;    // [T, C]: the output of DeltaConv, in fp32 for the kernels below
  Matrix gates;  // [T, 2H] fp32
};

// The recurrent form of the delta rule, which runs token by token.
struct DeltaRule {
  DeltaInputs inputs;
  Matrix o;       // [T, H V] out
  float* states;  // [num_seqs, H, K, V] out, optional: each sequence's final state
};
TIGON_KERNEL(DeltaRule);

// Recomputes the recurrence and then runs it backward, saving states only at chunk boundaries. All matrices
// are fp32.
struct DeltaRuleBackward {
  DeltaInputs inputs;
  Matrix grad_o;          // [T, H V]
  Matrix grad_qkv;        // [T, C] out
  Matrix grad_gates;      // [T, 2H] out: the gradient of [log(beta) | g]
  Matrix v_new;           // [T, H V] scratch
  Matrix decayed_states;  // [T, G V] scratch
  Matrix states;          // [T / kChunkRows H, K V] scratch
  Matrix grad_states;     // [T / kChunkRows H, K V] scratch
};
TIGON_KERNEL(DeltaRuleBackward);

// One decoding step: a single token of each of T sequences.
struct DeltaStep {
  DeltaInputs inputs;
  Matrix o;       // [T, H V] out
  float* states;  // [T, H, K, V] in and out
};
TIGON_KERNEL(DeltaStep);

}  // namespace tigon
