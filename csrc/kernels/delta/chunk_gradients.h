// The gradients of q, k and the gates, which need no other chunk once the scans have run. With D for a
// gradient, S for the state that enters and DS for the gradient of the one that leaves:
//   A = E * (DO W'),   B = -E * (DV W') below its diagonal,   Dlog(beta) = the diagonal of DV W',
//   DQ = kept DO S' + A K,   DK = written W DS' - kept DV S' + A'Q + (B + B') K.
//
// A token's g scales exactly the paths that cross it: from the entering state or an earlier token, to the
// leaving state or a token from it on. Its gradient is added up from those alone. The shorter way, through
// q.Dq - k.Dk, leaves the rounding of large terms that cancel, which drowns it under strong decay.
#pragma once

#include "kernels/delta/chunk_scans.h"

namespace tigon::delta {

// A block takes one key head of one chunk, and streams the slices of its value heads. A warp has a strip of
// 16 tokens and one half of the key's columns. The first half's warps also find A, and the second's B.
template <class Simt>
struct ChunkGradients {
  using W = Warp<Simt>;
  static constexpr int kWarps = 2 * kChunkBlocks;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kResident = 1;
  static constexpr int kStages = Simt::kPortable ? 2 : 4;
  // 99 KiB has no room for a Reduction of its own, so it takes the place of a head's last slice.
  static constexpr bool kReusesStage = Simt::kPortable;
  static constexpr int kBuffers = kReusesStage ? kStages : kStages + 1;
  static_assert(kSlices % kStages == 0);
  static constexpr int kHalfBlocks = kSizeBlocks / 2;
  static_assert(kHalfBlocks == kChunkBlocks);
  using Move = Movers<Simt, kThreads>;
  using Strip = Sums[kHalfBlocks];

  struct Stage {
    SliceTile grads[2];  // DO and DV
    SliceTile errors;
    StateTile state;
    StateTile grad_state;
  };
  // Parts of g's gradient, by where a path ends or starts.
  struct Paths {
    float to_token[2][kChunkRows];
    float token_to_token[2][kChunkBlocks][kChunkRows];  // by its start, from each half and strip
    float token_to_state[2][kChunkRows];
    float state_to_state[kWarps];
  };
  // What the warps exchange once they have been through a value head's slices.
  struct Reduction {
    Tile<kChunkRows, kChunkRows> pairs[2];  // A and B
    Paths paths;
  };
  struct Shared {
    HeadTile qk[2];
    union {
      Stage stage;
      Reduction reduction;
    } buffers[kBuffers];
    Scales scales;  // They arrive with a head's last slice.

    TIGON_INLINE Stage& stage(int step) { return buffers[step % kStages].stage; }
    TIGON_INLINE Reduction& reduction() { return buffers[kBuffers - 1].reduction; }
  };

  // What a warp adds up over one value head's slices.
  struct Products {
    Strip read;                // DO S'
    Strip recalled;            // DV S'
    Strip written;             // W DS'
    Sums pairs[kChunkBlocks];  // DO W' or DV W'
    float through;             // of S . DS
  };

  ChunkedDeltaRuleBackward op;

  int64_t blocks() const { return op.inputs.chunks.slots * op.inputs.shape.key_heads; }

  TIGON_INLINE void operator()(Shared& shared, int block) const {
    const DeltaShape& shape = op.inputs.shape;
    const int number = block / shape.key_heads;
    const Chunk chunk = op.inputs.chunks.table[number];
    if (chunk.rows() == 0) return;
    const int key_col = block % shape.key_heads * kSize;
    const int group = shape.group();
    const int first_head = block % shape.key_heads * group;
    const Record* records = static_cast<const Record*>(op.notes.records) + int64_t{number} * shape.heads;
    const auto fetch_step = [&](int step) {
      if (step < group * kSlices) {
        fetch(shared.stage(step), chunk, first_head * kSize + step * kSliceCols);
        if (step % kSlices == kSlices - 1)
          Move::fetch(shared.scales, records[first_head + step / kSlices].scales);
      }
      Simt::commit();
    };
    Move::fetch(shared.qk[0], op.inputs.mixed, chunk.first, key_col, chunk.rows());
    Move::fetch(shared.qk[1], op.inputs.mixed, chunk.first, shape.key_width() + key_col, chunk.rows());
    for (int step = 0; step < kStages - 1; ++step) fetch_step(step);

    Strip grad_q = {};
    Strip grad_k = {};
    for (int member = 0; member < group; ++member) {
      Products products = {};
      const int end = (member + 1) * kSlices;
      for (int step = member * kSlices; step < end; ++step) {
        Simt::template await<kStages - 2>();
        Simt::sync();
        fetch_step(step + kStages - 1);
        multiply(products, shared.stage(step));
      }
      if (kReusesStage) Simt::sync();
      const Scales& scales = shared.scales;
      float to_token[2] = {};
      add_state_terms(grad_q, grad_k, to_token, products, scales, shared);
      if (half() == 1) send_beta_gradients(products, chunk, first_head + member);
      weigh_pairs(to_token, products, scales, shared);
      Simt::sync();
      if (W::number() == 0)
        send_decay_gradients(shared.reduction().paths, scales, chunk, first_head + member);
      add_pair_terms(grad_q, grad_k, shared);
    }

    Simt::sync();
    TIGON_UNROLL
    for (int n = 0; n < kHalfBlocks; ++n) {
      W::store(narrowed(grad_q[n]), shared.qk[0], strip(), key_block(n));
      W::store(narrowed(grad_k[n]), shared.qk[1], strip(), key_block(n));
    }
    Simt::sync();
    Move::send(shared.qk[0], op.grad_mixed, chunk.first, key_col, chunk.rows());
    Move::send(shared.qk[1], op.grad_mixed, chunk.first, shape.key_width() + key_col, chunk.rows());
  }

 private:
  static TIGON_INLINE int half() { return W::number() / kChunkBlocks; }
  // Later strips have more pairs, so the two warps of a scheduler take opposite ones.
  static TIGON_INLINE int strip() { return half() == 0 ? W::number() : kWarps - 1 - W::number(); }
  static TIGON_INLINE int key_block(int n) { return half() * kHalfBlocks + n; }
  // A lane's elements lie in two rows.
  static TIGON_INLINE int which_row(int element) { return element / 2 % 2; }
  static TIGON_INLINE int token(int which) { return strip() * kSide + W::row(2 * which); }

  TIGON_INLINE void fetch(Stage& stage, const Chunk& chunk, int col) const {
    const DeltaShape& shape = op.inputs.shape;
    Move::fetch(stage.grads[0], op.grad_o, chunk.first, col, chunk.rows());
    Move::fetch(stage.grads[1], op.grad_mixed, chunk.first, 2 * shape.key_width() + col, chunk.rows());
    Move::fetch(stage.errors, op.notes.errors, chunk.first, col, chunk.rows());
    const auto fetch_state = [&](StateTile& tile, const Matrix& seams, int after_seam, bool is_zero) {
      // A copy of zeros reads nothing, but is still given an address that exists.
      if (is_zero) return Move::fetch(tile, op.notes.errors, 0, 0, 0);
      Move::fetch(tile, seams, state_row(shape, after_seam, col), 0, kSliceCols);
    };
    fetch_state(stage.state, op.notes.states, chunk.first, chunk.opens());
    fetch_state(stage.grad_state, op.grad_states, chunk.first + kChunkRows, chunk.closes());
  }

  static TIGON_INLINE void multiply(Products& products, const Stage& stage) {
    TIGON_UNROLL
    for (int depth = 0; depth < kSliceCols / kSide; ++depth) {
      const Left grad_o = W::left(stage.grads[0], strip(), depth);
      const Left grad_v = W::left(stage.grads[1], strip(), depth);
      const Left error = W::left(stage.errors, strip(), depth);
      TIGON_UNROLL
      for (int n = 0; n < kHalfBlocks; ++n) {
        const Right state = W::right(stage.state, depth, key_block(n));
        const Right grad_state = W::right(stage.grad_state, depth, key_block(n));
        W::add_product(products.read[n], grad_o, state);
        W::add_product(products.recalled[n], grad_v, state);
        W::add_product(products.written[n], error, grad_state);
      }
      // Each warp counts one block of the states.
      const Sums both = times(widened(W::right(stage.state, depth, key_block(strip()))),
                              widened(W::right(stage.grad_state, depth, key_block(strip()))));
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) products.through += both[e];
      const Left grad = half() == 0 ? grad_o : grad_v;
      TIGON_UNROLL
      for (int j = 0; j < kChunkBlocks; ++j) {
        if (j <= strip())
          W::add_product(products.pairs[j], grad, W::right_transposed(stage.errors, j, depth));
      }
    }
  }

  static TIGON_INLINE void add_state_terms(Strip& grad_q, Strip& grad_k, float (&to_token)[2],
                                           const Products& products, const Scales& scales, Shared& shared) {
    const float kept[2] = {scales.kept[token(0)], scales.kept[token(1)]};
    const float written[2] = {scales.written[token(0)], scales.written[token(1)]};
    float to_state[2] = {};
    TIGON_UNROLL
    for (int n = 0; n < kHalfBlocks; ++n) {
      const Sums q = widened(W::left(shared.qk[0], strip(), key_block(n)));
      const Sums k = widened(W::left(shared.qk[1], strip(), key_block(n)));
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        const int which = which_row(e);
        const float by_reading = kept[which] * products.read[n][e];
        const float by_recalling = -kept[which] * products.recalled[n][e];
        const float by_writing = written[which] * products.written[n][e];
        grad_q[n][e] += by_reading;
        grad_k[n][e] += by_recalling + by_writing;
        to_token[which] += q[e] * by_reading + k[e] * by_recalling;
        to_state[which] += k[e] * by_writing;
      }
    }
    note_rows(shared.reduction().paths.token_to_state, to_state);
    const float through = W::sum(products.through);
    if (W::lane() == 0) shared.reduction().paths.state_to_state[W::number()] = through;
  }

  static TIGON_INLINE void note_rows(float (&halves)[2][kChunkRows], const float (&shares)[2]) {
    TIGON_UNROLL
    for (int which = 0; which < 2; ++which) {
      const float total = W::sum_along_row(shares[which]);
      if (W::col(0) == 0) halves[half()][token(which)] = total;
    }
  }

  TIGON_INLINE void send_beta_gradients(const Products& products, const Chunk& chunk, int head) const {
    float diagonal[2] = {};
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        float& own = diagonal[which_row(e)];
        own = j == strip() && W::row(e) == W::col(e) ? products.pairs[j][e] : own;
      }
    }
    if (W::row(0) / 2 != W::col(0) / 2) return;
    TIGON_UNROLL
    for (int which = 0; which < 2; ++which) {
      if (token(which) < chunk.rows())
        *op.grad_gates.at<float>(chunk.first + token(which), head) = diagonal[which];
    }
  }

  // Finds the warp's strip of A or B, and what each of its pairs of tokens adds to g's gradient.
  static TIGON_INLINE void weigh_pairs(float (&to_token)[2], const Products& products, const Scales& scales,
                                       Shared& shared) {
    Sums dots[kChunkBlocks] = {};  // QK' or KK'
    TIGON_UNROLL
    for (int depth = 0; depth < kSizeBlocks; ++depth) {
      const Left later = W::left(shared.qk[half()], strip(), depth);
      TIGON_UNROLL
      for (int j = 0; j < kChunkBlocks; ++j) {
        if (j <= strip()) W::add_product(dots[j], later, W::right_transposed(shared.qk[1], j, depth));
      }
    }
    const float sign = half() == 0 ? 1.0F : -1.0F;
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      if (j > strip()) continue;
      Sums weighed = times(products.pairs[j], scales.template between<W>(strip(), j));
      Sums paths;
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        const int row = token(which_row(e));
        const int col = j * kSide + W::col(e);
        weighed[e] = col + half() <= row ? sign * weighed[e] : 0.0F;
        paths[e] = col < row ? weighed[e] * dots[j][e] : 0.0F;
        to_token[which_row(e)] += paths[e];
      }
      W::store(narrowed(weighed), shared.reduction().pairs[half()], strip(), j);
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        if (which_row(e) == 0) paths[e] = W::sum_along_column(paths[e] + paths[e + 2]);
      }
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        if (which_row(e) == 0 && W::row(0) == 0)
          shared.reduction().paths.token_to_token[half()][strip()][j * kSide + W::col(e)] = paths[e];
      }
    }
    note_rows(shared.reduction().paths.to_token, to_token);
  }

  // For one warp, with two tokens a lane.
  TIGON_INLINE void send_decay_gradients(const Paths& paths, const Scales& scales, const Chunk& chunk,
                                         int head) const {
    const int first = 2 * W::lane();
    float arriving[2];  // less the paths that start at the token and end at another
    float leaving[2];
    TIGON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = first + i;
      arriving[i] = paths.to_token[0][row] + paths.to_token[1][row];
      for (int later = row / kSide; later < kChunkBlocks; ++later)
        arriving[i] -= paths.token_to_token[0][later][row] + paths.token_to_token[1][later][row];
      leaving[i] = paths.token_to_state[0][row] + paths.token_to_state[1][row];
    }
    float common = 0.0F;
    for (const float share : paths.state_to_state) common += share * scales.across_chunk();
    common += W::sum_of_others(leaving[0] + leaving[1]);
    common += W::template sum_of_others<1>(arriving[0] + arriving[1]) + arriving[1];
    TIGON_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (first + i >= chunk.rows()) continue;
      // A sample's first token decays a state of zeros.
      const bool idle = chunk.opens() && first + i == 0;
      *op.grad_gates.at<float>(chunk.first + first + i, op.inputs.shape.heads + head) =
          idle ? 0.0F : common + (i == 0 ? arriving[0] : leaving[0]);
    }
  }

  static TIGON_INLINE void add_pair_terms(Strip& grad_q, Strip& grad_k, Shared& shared) {
    const auto add = [&](Strip& sums, const Left& weights, const HeadTile& tile, int other) {
      TIGON_UNROLL
      for (int n = 0; n < kHalfBlocks; ++n)
        W::add_product(sums[n], weights, W::right(tile, other, key_block(n)));
    };
    for (int earlier = 0; earlier <= strip(); ++earlier) {
      add(grad_q, W::left(shared.reduction().pairs[0], strip(), earlier), shared.qk[1], earlier);
      add(grad_k, W::left(shared.reduction().pairs[1], strip(), earlier), shared.qk[1], earlier);
    }
    for (int later = strip(); later < kChunkBlocks; ++later) {
      add(grad_k, W::left_transposed(shared.reduction().pairs[0], later, strip()), shared.qk[0], later);
      add(grad_k, W::left_transposed(shared.reduction().pairs[1], later, strip()), shared.qk[1], later);
    }
  }
};

}  // namespace tigon::delta
