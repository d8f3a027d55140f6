// The gated delta rule of Qwen3.5, within each of the samples packed into T rows. There are G key heads of
// size K and H value heads of size V, and value head h reads key head h / (H / G). C is 2 G K + H V.
//
// A value head has a state S [K, V], which is zero at a sample's start. Each token does
//   S = exp(g) S,   w = v - S'k,   S += beta k w',   o = S'q.
//
// These kernels use no tensor cores; chunked.h has the recurrence for those. All arithmetic is fp32, and a
// Matrix may have any dtype unless one is given. No result depends on a row of another sample.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int kMaxDeltaHeadSize = 256;
constexpr int kMaxDeltaTaps = 4;
constexpr int kChunkRows = 64;

struct DeltaShape {
  int key_heads;
  int key_size;
  int heads;
  int value_size;

  TIGON_INLINE int group() const { return heads / key_heads; }
  TIGON_INLINE int key_width() const { return key_heads * key_size; }
  TIGON_INLINE int value_width() const { return heads * value_size; }
  TIGON_INLINE int channels() const { return 2 * key_width() + value_width(); }
};

// Up to kChunkRows rows of one sample. Only a sample's last chunk is short.
struct alignas(16) Chunk {
  int first;
  int sample;
  int start;  // of the sample
  int end;    // of the sample

  TIGON_INLINE int rows() const { return end - first < kChunkRows ? end - first : kChunkRows; }
  TIGON_INLINE bool opens() const { return first == start; }
  TIGON_INLINE bool closes() const { return end - first <= kChunkRows; }
};

// A seam is where two chunks of one sample meet, and is where the backward pass keeps a state. Each follows a
// whole chunk, so T rows have at most T / kChunkRows of them, and the row after a seam gives it a number.
TIGON_INLINE int64_t seam_before(int row) { return row / kChunkRows - 1; }

struct Chunks {
  const int32_t*
      cu_seqlens;  // [samples + 1], from 0 to T. For DeltaStep it is null, and each row is a sample.
  Chunk* table;    // [slots], in the order of their rows. Those past `used` have no rows.
  int32_t* used;   // one value
  int64_t slots;
  int64_t samples;

  static int64_t slots_for(int64_t tokens, int64_t samples) {
    return smaller(tokens, tokens / kChunkRows + samples);
  }
};

struct CutChunks {
  Chunks chunks;  // `table` and `used` are written
};
TIGON_KERNEL(CutChunks);

// [q | k | v] = SiLU of the causal convolution of x. Heads of q and k are then divided by the root of their
// sum of squares plus 1e-6, and q by the root of K.
struct DeltaMix {
  DeltaShape shape;
  Chunks chunks;
  Matrix x;       // [T, C]
  Matrix taps;    // [C, W], W <= kMaxDeltaTaps. The last weighs the token itself.
  Matrix mixed;   // [T, C] out
  Matrix recent;  // [T C, W] in and out, for DeltaStep alone: each sample's last W inputs
};
TIGON_KERNEL(DeltaMix);

struct DeltaMixBackward {
  DeltaShape shape;
  Chunks chunks;
  Matrix x;
  Matrix taps;
  Matrix grad_mixed;  // [T, C]
  Matrix grad_x;      // [T, C] out
  Matrix partials;    // [slots, C W] fp32 out, optional: its rows add up to the taps' gradient
};
TIGON_KERNEL(DeltaMixBackward);

// beta = sigmoid(b), and g = -exp(log_rate) softplus(a + step_bias).
struct DeltaGates {
  Matrix logits;     // [T, 2H]: [b | a]
  Matrix log_rate;   // [1, H]
  Matrix step_bias;  // [1, H]
  Matrix gates;      // [T, 2H] fp32 out: [beta | g]
};
TIGON_KERNEL(DeltaGates);

struct DeltaGatesBackward {
  Chunks chunks;
  Matrix logits;
  Matrix log_rate;
  Matrix step_bias;
  Matrix grad_gates;   // [T, 2H] fp32: of [log(beta) | g]
  Matrix grad_logits;  // [T, 2H] out
  Matrix partials;     // [slots, 2H] fp32 out: its rows add up to the gradient of [log_rate | step_bias]
};
TIGON_KERNEL(DeltaGatesBackward);

// y = weight * o / sqrt(mean(o^2) + eps) * SiLU(z) for each head, rounded once.
struct GatedNorm {
  DeltaShape shape;
  Chunks chunks;
  Matrix o;       // [T, H V]
  Matrix z;       // [T, H V]
  Matrix weight;  // [1, V]
  float eps;
  Matrix y;  // [T, H V] out; not used backward
};
TIGON_KERNEL(GatedNorm);

struct GatedNormBackward {
  GatedNorm forward;
  Matrix grad_y;
  Matrix grad_o;    // out
  Matrix grad_z;    // out
  Matrix partials;  // [slots H, V] fp32 out: its rows add up to the weight's gradient
};
TIGON_KERNEL(GatedNormBackward);

struct DeltaInputs {
  DeltaShape shape;
  Chunks chunks;
  Matrix mixed;  // [T, C], fp32 for the kernels below
  Matrix gates;  // [T, 2H] fp32
};

// The recurrence, token by token.
struct DeltaRule {
  DeltaInputs inputs;
  Matrix o;       // [T, H V] out
  float* states;  // [samples, H, K, V] out, optional: each sample's last
};
TIGON_KERNEL(DeltaRule);

// Runs the recurrence again and then backward, keeping states only at seams. All matrices are fp32.
struct DeltaRuleBackward {
  DeltaInputs inputs;
  Matrix grad_o;       // [T, H V]
  Matrix grad_mixed;   // [T, C] out
  Matrix grad_gates;   // [T, 2H] out: of [log(beta) | g]
  Matrix errors;       // [T, H V] scratch: w
  Matrix history;      // [T, G V] scratch
  Matrix states;       // [T / kChunkRows H, K V] scratch
  Matrix grad_states;  // likewise
};
TIGON_KERNEL(DeltaRuleBackward);

// One token of each of T samples.
struct DeltaStep {
  DeltaInputs inputs;
  Matrix o;       // [T, H V] out
  float* states;  // [T, H, K, V] in and out
};
TIGON_KERNEL(DeltaStep);

}  // namespace tigon
