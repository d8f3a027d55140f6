// Qwen3.5's gated delta rule (Gated DeltaNet), over sequences that are packed into T rows. There are G key
// heads of dimension K and H value heads of dimension V, and value head h reads key head h / (H / G). The
// convolution has C = 2 G K + H V channels.
//
// Each value head has a recurrent state S [K, V], which is zero at the start of a sequence. Each token does
//   S = exp(g) S,   v_new = v - S'k,   S += beta k v_new',   o = S'q.
//
// These kernels use no tensor cores; chunked.h has the chunkwise form that does. All arithmetic is fp32, and
// a Matrix may have any dtype unless one is given. Without `Forks`, no result depends on a row of another
// sequence.
#pragma once

#include <span>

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

// Lets a sequence, the child, continue from the state that its parent has at a chunk boundary. The child's
// first chunk repeats the tokens before that boundary, which its convolution reads. That chunk's outputs are
// meaningless, and must get no gradient. After it the child takes the parent's state, and the backward pass
// adds the state's gradient to the parent's. A boundary that follows such a chunk has no children.
//
// Sequences are ordered by level. A child's level is one above its parent's, and the levels run one after
// another.
struct Forks {
  struct Range {
    int32_t begin = 0;
    int32_t end = 0;
  };

  const Range* children = nullptr;      // [T / kChunkRows]: the sequences that continue from each boundary
  std::span<const int32_t> level_ends;  // on the host
  int32_t first_child = 0;              // the first level's end
  float* states = nullptr;              // [num_seqs - first_child, H, K, V] scratch

  // Calls `body` with each level's sequences, which are all of them if there are no forks.
  template <class Body>
  void for_each_level(int64_t num_seqs, bool in_reverse, const Body& body) const {
    if (children == nullptr) return body(Range{0, static_cast<int32_t>(num_seqs)});
    for (size_t i = 0; i < level_ends.size(); ++i) {
      const size_t level = in_reverse ? level_ends.size() - 1 - i : i;
      body(Range{level > 0 ? level_ends[level - 1] : 0, level_ends[level]});
    }
  }

  // Passes a state across the boundary before `row` of a sequence, or its gradient back.
  // for_each(slot, body) must call body(own, stored) on the caller's values, and on those in that slot of
  // `states`.
  template <bool kBackward, class ForEach>
  TIGON_INLINE void cross(int seq, int seq_start, int row, const ForEach& for_each) const {
    if (children == nullptr) return;
    const bool is_child = seq >= first_child && row == seq_start + kChunkRows;
    const Range range = is_child ? Range{seq, seq + 1} : children[boundary_before(row)];
    for (int child = range.begin; child < range.end; ++child) {
      if (is_child == kBackward) {
        for_each(child - first_child, [](float& own, float& stored) {
          stored = own;
          if (kBackward) own = 0.0F;
        });
      } else {
        for_each(child - first_child,
                 [](float& own, float& stored) { own = kBackward ? own + stored : stored; });
      }
    }
  }
};

struct DeltaInputs {
  DeltaShape shape;
  Chunks chunks;
  Matrix qkv;    // [T, C]: the output of DeltaConv, in fp32 for the kernels below
  Matrix gates;  // [T, 2H] fp32
  Forks forks = {};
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
