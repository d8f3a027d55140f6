// The gradients of q, k and the gates. Once the scans have run, each chunk is independent. With S the
// incoming state and dS the gradient of the outgoing one,
//   A = E * (dO Vnew'),   B = -E * (dV Vnew') below its diagonal,   dlog(beta) = diagonal(dV Vnew'),
//   dQ = decay dO S' + A K,   dK = write Vnew dS' - decay dV S' + A'Q + (B + B') K.
//
// A token's g scales exactly the paths that cross it: those from the incoming state or an earlier token, to
// the outgoing state, the token itself or a later one. Its gradient is summed from those paths alone. The
// shorter formula, q.dq - k.dk, subtracts large terms whose rounding errors swamp the result under strong
// decay.
#pragma once

#include "kernels/delta/chunk_scans.h"

namespace tigon::delta {

// Each thread block takes one key head of one chunk, and streams in the slices of its value heads. A warp
// covers 16 tokens and one half of the key's columns. The warps of the first half also compute A, and those
// of the second compute B.
template <class Simt>
struct ChunkGradients {
  using W = Warp<Simt>;
  static constexpr int kWarps = 2 * kChunkBlocks;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kStages = Simt::kPortable ? 2 : 4;
  // 99 KiB has no space for a separate Reduction, so it reuses the stage of a head's last slice.
  static constexpr bool kReusesStage = Simt::kPortable;
  static constexpr int kBuffers = kReusesStage ? kStages : kStages + 1;
  static_assert(kSlices % kStages == 0);
  static constexpr int kHalfBlocks = kHeadBlocks / 2;
  static_assert(kHalfBlocks == kChunkBlocks);
  using Copier = TileCopier<Simt, kThreads>;
  using RowAccumulator = Accumulator[kHalfBlocks];

  struct Stage {
    SliceTile grads[2];  // dO and dV
    SliceTile v_new;
    StateTile state;
    StateTile grad_state;
  };
  // The terms of g's gradient, grouped by where a path starts or ends.
  struct Paths {
    float to_token[2][kChunkRows];
    // indexed by half, row block and the path's start
    float token_to_token[2][kChunkBlocks][kChunkRows];
    float token_to_state[2][kChunkRows];
    float state_to_state[kWarps];
  };
  // The data that the warps exchange after the last slice of a value head.
  struct Reduction {
    Tile<kChunkRows, kChunkRows> pairs[2];  // A and B
    Paths paths;
  };
  struct SharedStorage {
    HeadTile qk[2];
    union {
      Stage stage;
      Reduction reduction;
    } buffers[kBuffers];
    ChunkGates gates;  // The gates are loaded with a head's last slice.

    TIGON_INLINE Stage& stage(int step) { return buffers[step % kStages].stage; }
    TIGON_INLINE Reduction& reduction() { return buffers[kBuffers - 1].reduction; }
  };

  // A warp's accumulators over the slices of one value head.
  struct HeadAccumulators {
    RowAccumulator grad_o_state;      // dO S'
    RowAccumulator grad_v_state;      // dV S'
    RowAccumulator v_new_grad_state;  // Vnew dS'
    Accumulator pairs[kChunkBlocks];  // dO Vnew' or dV Vnew'
    float state_dot;                  // this lane's part of the dot product of S and dS
  };

  ChunkedDeltaRuleBackward op;

  int64_t blocks() const { return op.inputs.chunks.capacity * op.inputs.shape.key_heads; }

  TIGON_INLINE void operator()(SharedStorage& shared, int block) const {
    const DeltaShape& shape = op.inputs.shape;
    const int chunk_index = block / shape.key_heads;
    const Chunk chunk = op.inputs.chunks.table[chunk_index];
    if (chunk.rows() == 0) return;
    const int key_col = block % shape.key_heads * kHeadDim;
    const int group = shape.group();
    const int first_head = block % shape.key_heads * group;
    const ChunkFactors* head_factors =
        static_cast<const ChunkFactors*>(op.saved.factors) + int64_t{chunk_index} * shape.value_heads;
    const auto load_step = [&](int step) {
      if (step < group * kSlices) {
        load_stage(shared.stage(step), chunk, first_head * kHeadDim + step * kSliceCols);
        if (step % kSlices == kSlices - 1)
          Copier::load_async(shared.gates, head_factors[first_head + step / kSlices].gates);
      }
      Simt::cp_async_commit();
    };
    Copier::load_async(shared.qk[0], op.inputs.qkv, chunk.first_row, key_col, chunk.rows());
    Copier::load_async(shared.qk[1], op.inputs.qkv, chunk.first_row, shape.key_width() + key_col,
                       chunk.rows());
    for (int step = 0; step < kStages - 1; ++step) load_step(step);

    RowAccumulator grad_q = {};
    RowAccumulator grad_k = {};
    for (int head_in_group = 0; head_in_group < group; ++head_in_group) {
      HeadAccumulators acc = {};
      const int end = (head_in_group + 1) * kSlices;
      for (int step = head_in_group * kSlices; step < end; ++step) {
        Simt::template cp_async_wait<kStages - 2>();
        Simt::sync();
        load_step(step + kStages - 1);
        accumulate_slice(acc, shared.stage(step));
      }
      if (kReusesStage) Simt::sync();
      const ChunkGates& gates = shared.gates;
      float to_token[2] = {};
      add_state_terms(grad_q, grad_k, to_token, acc, gates, shared);
      if (half() == 1) store_beta_gradients(acc, chunk, first_head + head_in_group);
      compute_pair_terms(to_token, acc, gates, shared);
      Simt::sync();
      if (W::warp_id() == 0)
        store_decay_gradients(shared.reduction().paths, gates, chunk, first_head + head_in_group);
      add_pair_terms(grad_q, grad_k, shared);
    }

    Simt::sync();
    TIGON_UNROLL
    for (int n = 0; n < kHalfBlocks; ++n) {
      W::store(to_bf16(grad_q[n]), shared.qk[0], row_block(), key_block(n));
      W::store(to_bf16(grad_k[n]), shared.qk[1], row_block(), key_block(n));
    }
    Simt::sync();
    Copier::store(shared.qk[0], op.grad_qkv, chunk.first_row, key_col, chunk.rows());
    Copier::store(shared.qk[1], op.grad_qkv, chunk.first_row, shape.key_width() + key_col, chunk.rows());
  }

 private:
  static TIGON_INLINE int half() { return W::warp_id() / kChunkBlocks; }
  // Later row blocks have more token pairs, so the two warps of a scheduler take row blocks from opposite
  // ends.
  static TIGON_INLINE int row_block() { return half() == 0 ? W::warp_id() : kWarps - 1 - W::warp_id(); }
  static TIGON_INLINE int key_block(int n) { return half() * kHalfBlocks + n; }
  // Each of a lane's elements lies in one of two rows.
  static TIGON_INLINE int which_row(int element) { return element / 2 % 2; }
  static TIGON_INLINE int token(int which) { return row_block() * kBlockDim + W::row(2 * which); }

  TIGON_INLINE void load_stage(Stage& stage, const Chunk& chunk, int col) const {
    const DeltaShape& shape = op.inputs.shape;
    Copier::load_async(stage.grads[0], op.grad_o, chunk.first_row, col, chunk.rows());
    Copier::load_async(stage.grads[1], op.grad_qkv, chunk.first_row, 2 * shape.key_width() + col,
                       chunk.rows());
    Copier::load_async(stage.v_new, op.saved.v_new, chunk.first_row, col, chunk.rows());
    const auto load_state = [&](StateTile& tile, const Matrix& boundary_states, int boundary_row,
                                bool is_zero) {
      // A copy that fills with zeros reads nothing, but it still needs a valid address.
      const Matrix source{is_zero ? op.saved.v_new.data
                                  : boundary_states.at<BFloat16>(state_row(shape, boundary_row, col), 0),
                          DType::bf16, kSliceCols, kHeadDim, kHeadDim};
      Copier::load_async(tile, source, 0, 0, is_zero ? 0 : kSliceCols);
    };
    load_state(stage.state, op.saved.states, chunk.first_row, chunk.starts_sequence());
    load_state(stage.grad_state, op.grad_states, chunk.first_row + kChunkRows, chunk.ends_sequence());
  }

  static TIGON_INLINE void accumulate_slice(HeadAccumulators& acc, const Stage& stage) {
    TIGON_UNROLL
    for (int k_block = 0; k_block < kSliceCols / kBlockDim; ++k_block) {
      const FragmentA grad_o = W::load_a(stage.grads[0], row_block(), k_block);
      const FragmentA grad_v = W::load_a(stage.grads[1], row_block(), k_block);
      const FragmentA v_new_block = W::load_a(stage.v_new, row_block(), k_block);
      TIGON_UNROLL
      for (int n = 0; n < kHalfBlocks; ++n) {
        const FragmentB state = W::load_b(stage.state, k_block, key_block(n));
        const FragmentB grad_state = W::load_b(stage.grad_state, k_block, key_block(n));
        W::mma(acc.grad_o_state[n], grad_o, state);
        W::mma(acc.grad_v_state[n], grad_v, state);
        W::mma(acc.v_new_grad_state[n], v_new_block, grad_state);
      }
      // Each warp adds one block of S . dS.
      const Accumulator state_products =
          times(to_float(W::load_b(stage.state, k_block, key_block(row_block()))),
                to_float(W::load_b(stage.grad_state, k_block, key_block(row_block()))));
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) acc.state_dot += state_products[e];
      // Blocks above the diagonal are computed too, because a branch around each would serialize the MMAs.
      const FragmentA grad = half() == 0 ? grad_o : grad_v;
      TIGON_UNROLL
      for (int j = 0; j < kChunkBlocks; ++j)
        W::mma(acc.pairs[j], grad, W::load_b_transposed(stage.v_new, j, k_block));
    }
  }

  static TIGON_INLINE void add_state_terms(RowAccumulator& grad_q, RowAccumulator& grad_k,
                                           float (&to_token)[2], const HeadAccumulators& acc,
                                           const ChunkGates& gates, SharedStorage& shared) {
    const float decay[2] = {gates.decay[token(0)], gates.decay[token(1)]};
    const float write[2] = {gates.write[token(0)], gates.write[token(1)]};
    float to_state[2] = {};
    TIGON_UNROLL
    for (int n = 0; n < kHalfBlocks; ++n) {
      const Accumulator q = to_float(W::load_a(shared.qk[0], row_block(), key_block(n)));
      const Accumulator k = to_float(W::load_a(shared.qk[1], row_block(), key_block(n)));
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        const int which = which_row(e);
        const float from_output = decay[which] * acc.grad_o_state[n][e];
        const float from_prediction = -decay[which] * acc.grad_v_state[n][e];
        const float from_update = write[which] * acc.v_new_grad_state[n][e];
        grad_q[n][e] += from_output;
        grad_k[n][e] += from_prediction + from_update;
        to_token[which] += q[e] * from_output + k[e] * from_prediction;
        to_state[which] += k[e] * from_update;
      }
    }
    reduce_rows(shared.reduction().paths.token_to_state, to_state);
    const float state_dot = W::sum(acc.state_dot);
    if (W::lane() == 0) shared.reduction().paths.state_to_state[W::warp_id()] = state_dot;
  }

  static TIGON_INLINE void reduce_rows(float (&halves)[2][kChunkRows], const float (&partials)[2]) {
    TIGON_UNROLL
    for (int which = 0; which < 2; ++which) {
      const float total = W::sum_along_row(partials[which]);
      if (W::col(0) == 0) halves[half()][token(which)] = total;
    }
  }

  TIGON_INLINE void store_beta_gradients(const HeadAccumulators& acc, const Chunk& chunk, int head) const {
    float diagonal[2] = {};
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        float& entry = diagonal[which_row(e)];
        entry = j == row_block() && W::row(e) == W::col(e) ? acc.pairs[j][e] : entry;
      }
    }
    if (W::row(0) / 2 != W::col(0) / 2) return;
    TIGON_UNROLL
    for (int which = 0; which < 2; ++which) {
      if (token(which) < chunk.rows())
        *op.grad_gates.at<float>(chunk.first_row + token(which), head) = diagonal[which];
    }
  }

  // Computes the warp's 16 rows of A or B, and each token pair's contribution to g's gradient.
  static TIGON_INLINE void compute_pair_terms(float (&to_token)[2], const HeadAccumulators& acc,
                                              const ChunkGates& gates, SharedStorage& shared) {
    Accumulator dots[kChunkBlocks] = {};  // QK' or KK'
    TIGON_UNROLL
    for (int k_block = 0; k_block < kHeadBlocks; ++k_block) {
      const FragmentA later = W::load_a(shared.qk[half()], row_block(), k_block);
      TIGON_UNROLL
      for (int j = 0; j < kChunkBlocks; ++j)
        W::mma(dots[j], later, W::load_b_transposed(shared.qk[1], j, k_block));
    }
    const float sign = half() == 0 ? 1.0F : -1.0F;
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      if (j > row_block()) continue;
      Accumulator weighted = times(acc.pairs[j], gates.template pair_decay<W>(row_block(), j));
      Accumulator paths;
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        const int row = token(which_row(e));
        const int col = j * kBlockDim + W::col(e);
        weighted[e] = col + half() <= row ? sign * weighted[e] : 0.0F;
        paths[e] = col < row ? weighted[e] * dots[j][e] : 0.0F;
        to_token[which_row(e)] += paths[e];
      }
      W::store(to_bf16(weighted), shared.reduction().pairs[half()], row_block(), j);
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        if (which_row(e) == 0) paths[e] = W::sum_along_column(paths[e] + paths[e + 2]);
      }
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        if (which_row(e) == 0 && W::row(0) == 0)
          shared.reduction().paths.token_to_token[half()][row_block()][j * kBlockDim + W::col(e)] = paths[e];
      }
    }
    reduce_rows(shared.reduction().paths.to_token, to_token);
  }

  // Sums the paths into g's gradient. One warp runs this, with two tokens for each lane.
  TIGON_INLINE void store_decay_gradients(const Paths& paths, const ChunkGates& gates, const Chunk& chunk,
                                          int head) const {
    const int first = 2 * W::lane();
    float arriving[2];  // minus the paths from this token to a later one
    float leaving[2];
    TIGON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = first + i;
      arriving[i] = paths.to_token[0][row] + paths.to_token[1][row];
      for (int later = row / kBlockDim; later < kChunkBlocks; ++later)
        arriving[i] -= paths.token_to_token[0][later][row] + paths.token_to_token[1][later][row];
      leaving[i] = paths.token_to_state[0][row] + paths.token_to_state[1][row];
    }
    float common = 0.0F;
    for (const float partial : paths.state_to_state) common += partial * gates.chunk_decay();
    common += W::exclusive_scan(leaving[0] + leaving[1]);
    common += W::template exclusive_scan<1>(arriving[0] + arriving[1]) + arriving[1];
    TIGON_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (first + i >= chunk.rows()) continue;
      // The first token of a sequence decays a zero state, so its g has no gradient.
      const bool is_first_token = chunk.starts_sequence() && first + i == 0;
      *op.grad_gates.at<float>(chunk.first_row + first + i, op.inputs.shape.value_heads + head) =
          is_first_token ? 0.0F : common + (i == 0 ? arriving[0] : leaving[0]);
    }
  }

  static TIGON_INLINE void add_pair_terms(RowAccumulator& grad_q, RowAccumulator& grad_k,
                                          SharedStorage& shared) {
    const auto add = [&](RowAccumulator& grad, const FragmentA& weights, const HeadTile& tile, int other) {
      TIGON_UNROLL
      for (int n = 0; n < kHalfBlocks; ++n) W::mma(grad[n], weights, W::load_b(tile, other, key_block(n)));
    };
    for (int earlier = 0; earlier <= row_block(); ++earlier) {
      add(grad_q, W::load_a(shared.reduction().pairs[0], row_block(), earlier), shared.qk[1], earlier);
      add(grad_k, W::load_a(shared.reduction().pairs[1], row_block(), earlier), shared.qk[1], earlier);
    }
    for (int later = row_block(); later < kChunkBlocks; ++later) {
      add(grad_k, W::load_a_transposed(shared.reduction().pairs[0], later, row_block()), shared.qk[0], later);
      add(grad_k, W::load_a_transposed(shared.reduction().pairs[1], later, row_block()), shared.qk[1], later);
    }
  }
};

}  // namespace tigon::delta
