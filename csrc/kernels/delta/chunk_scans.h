// The sequential scans over a sequence's chunks. A consumer warp holds 16 columns of one head's state in
// registers, transposed. Everything that it computes is then the A operand of its next MMA, so no warp waits
// for another's result. Copy warps load the chunks ahead and store the results behind.
//
// 99 KiB of shared memory cannot hold two whole chunks, so on the portable path a second barrier splits each
// step into halves. Data that only one half touches has a single buffer, which is filled or drained during
// the other half.
#pragma once

#include "kernels/delta/chunk_prepare.h"

namespace tigon::delta {

enum class ScanMode {
  outputs,    // V -> O, and the final states
  recompute,  // V -> Vnew, and the states at the chunk boundaries
  both,       // outputs and recompute in one scan
  gradients,  // in reverse: dO -> dV, and the states' gradients at the chunk boundaries
};

TIGON_INLINE int64_t state_row(const DeltaShape& shape, int boundary_row, int col) {
  return boundary_before(boundary_row) * shape.value_width() + col;
}

// Warps are assigned to the four warp schedulers in turn. This renumbers six warps so that warps 0 and 1, the
// consumers, each have a scheduler to themselves.
template <class Simt>
struct RemappedWarps : Simt {
  static TIGON_INLINE unsigned thread() {
    const unsigned physical = Simt::thread();
    return physical < 4 * kLanes ? physical ^ (2 * kLanes) : physical;
  }
};

// Each thread block scans one slice of one head through one span of whole sequences.
template <class BaseSimt, ScanMode kMode>
struct ChunkScan {
  // The backward scan copies the most data, and measures faster with its copy warps on all four schedulers.
  using Simt = std::conditional_t<kMode == ScanMode::gradients, BaseSimt, RemappedWarps<BaseSimt>>;
  using W = Warp<Simt>;
  static constexpr int kConsumerThreads = kSliceCols / kBlockDim * kLanes;
  static constexpr int kCopyThreads = 128;
  static constexpr int kThreads = kConsumerThreads + kCopyThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr bool kSplitsStep = Simt::kPortable;
  static constexpr int kStages = kSplitsStep ? 2 : 3;
  static constexpr int kEarlyStages = kSplitsStep ? 1 : kStages;
  static constexpr int kResultStages = kSplitsStep ? 1 : 2;
  static constexpr bool kBackward = kMode == ScanMode::gradients;
  static constexpr bool kWritesO = kMode == ScanMode::outputs || kMode == ScanMode::both;
  static constexpr bool kSaves = kMode != ScanMode::outputs;
  using Copier = TileCopier<Simt, kCopyThreads, kConsumerThreads>;
  using State = Accumulator[kHeadBlocks];

  // Only the first half of a step reads these tiles.
  struct EarlyStage {
    HeadTile q;
    SliceTile source;
  };
  struct Stage {
    HeadTile k;
    ChunkFactors factors;
  };
  struct Results {
    SliceTile o;
    SliceTile saved;
    // This is the state before the chunk's update. The first half of a step writes it, and the second half
    // writes the other two tiles.
    StateTile state;
  };
  struct SharedStorage {
    EarlyStage early[kEarlyStages];
    Stage stages[kStages];
    Results results[kResultStages];
  };

  DeltaInputs inputs;
  const ChunkFactors* all_factors;
  Forks::Range seqs;
  int spans;      // among those sequences
  Matrix source;  // [T, H V]
  Matrix o;       // [T, H V]
  Matrix saved;   // [T, H V]: Vnew, or the gradient of V
  Matrix boundary_states;
  float* final_states = nullptr;

  int64_t blocks() const { return int64_t{spans} * inputs.shape.value_heads * kSlices; }

  TIGON_INLINE void operator()(SharedStorage& shared, int block) const {
    const int span = block / (inputs.shape.value_heads * kSlices);
    const int col = block % (inputs.shape.value_heads * kSlices) * kSliceCols;
    const int begin = span_start(span);
    const Work work{.begin = begin,
                    .steps = span_start(span + 1) - begin,
                    .col = col,
                    .key_col = col / kHeadDim / inputs.shape.group() * kHeadDim};
    if (work.steps <= 0) return;
    Simt::thread() < kConsumerThreads ? consume(shared, work) : copy(shared, work);
  }

 private:
  // A thread block's slice and span.
  struct Work {
    int begin;
    int steps;
    int col;
    int key_col;

    // A step past the last one repeats it.
    TIGON_INLINE int chunk_index(int step) const {
      return begin + (kBackward ? larger(steps - 1 - step, 0) : smaller(step, steps - 1));
    }
  };

  TIGON_INLINE void consume(SharedStorage& shared, const Work& work) const {
    State state = {};
    for (int step = 0; step < work.steps; ++step) {
      const Chunk chunk = inputs.chunks.table[work.chunk_index(step)];
      Simt::sync();
      advance(state, shared.early[step % kEarlyStages], shared.stages[step % kStages],
              shared.results[step % kResultStages]);
      if (kBackward ? chunk.starts_sequence() : chunk.ends_sequence())
        finish_sequence(state, chunk.seq, work.col);
      else
        cross_boundary(state, chunk, work.col);
    }
    Simt::sync();
  }

  // The copy warps have as little time for a step as the consumers. So they keep the chunks from the previous
  // step's on in registers, and read each from the table a step before they need it.
  TIGON_INLINE void copy(SharedStorage& shared, const Work& work) const {
    const auto load_step = [&](int step, const Chunk& chunk) {
      if (step < work.steps) {
        for_each_early_tile(shared.early[step % kEarlyStages], chunk, work, [&](auto&&... tile) {
          kSplitsStep&& step > 0 ? Copier::prefetch(tile...) : Copier::load_async(tile...);
        });
        load_stage(shared.stages[step % kStages], chunk, work.chunk_index(step), work);
      }
      Simt::cp_async_commit();
    };
    Chunk chunks[kStages + 2] = {};  // chunks[i] is that of step + i - 1
    TIGON_UNROLL
    for (int i = 0; i < kStages; ++i) chunks[i + 2] = inputs.chunks.table[work.chunk_index(i)];
    TIGON_UNROLL
    for (int step = 0; step < kStages - 1; ++step) load_step(step, chunks[step + 2]);

    for (int step = 0; step <= work.steps; ++step) {
      Simt::template cp_async_wait<kStages - 2>();
      Simt::sync();
      TIGON_UNROLL
      for (int i = 0; i <= kStages; ++i) chunks[i] = chunks[i + 1];
      chunks[kStages + 1] = inputs.chunks.table[work.chunk_index(step + kStages)];
      load_step(step + kStages - 1, chunks[kStages]);
      if (step > 0) {
        const Results& results = shared.results[(step - 1) % kResultStages];
        store_rows(results, chunks[0], work.col);
        if (!kSplitsStep) store_state(results, chunks[0], work.col);
      }
      if (!kSplitsStep || step == work.steps) continue;
      Simt::sync();
      if (step + 1 < work.steps)
        for_each_early_tile(shared.early[0], chunks[2], work,
                            [](auto&&... tile) { Copier::load_async(tile...); });
      Simt::cp_async_commit();
      store_state(shared.results[0], chunks[1], work.col);
    }
  }

  // Spans divide the chunks evenly, except that a whole sequence belongs to the span in which it starts.
  TIGON_INLINE int span_start(int span) const {
    const int first = first_chunk_of(seqs.begin);
    const int end = first_chunk_of(seqs.end);
    const int chunk_index = first + static_cast<int>(int64_t{end - first} * span / spans);
    if (chunk_index == end) return end;
    const Chunk chunk = inputs.chunks.table[chunk_index];
    return chunk.starts_sequence()
               ? chunk_index
               : chunk_index + static_cast<int>(ceil_div(chunk.seq_end - chunk.first_row, kChunkRows));
  }

  TIGON_INLINE int first_chunk_of(int seq) const {
    if (seq == 0) return 0;
    int high = *inputs.chunks.num_chunks;
    for (int low = seq < inputs.chunks.num_seqs ? 0 : high; low < high;) {
      const int middle = (low + high) / 2;
      if (inputs.chunks.table[middle].seq < seq)
        low = middle + 1;
      else
        high = middle;
    }
    return high;
  }

  // Calls `body` with the arguments of Copier::load_async for each tile of an EarlyStage.
  template <class Body>
  TIGON_INLINE void for_each_early_tile(EarlyStage& early, const Chunk& chunk, const Work& work,
                                        const Body& body) const {
    if (kMode != ScanMode::recompute) body(early.q, inputs.qkv, chunk.first_row, work.key_col, chunk.rows());
    body(early.source, source, chunk.first_row, work.col, chunk.rows());
  }

  TIGON_INLINE void load_stage(Stage& stage, const Chunk& chunk, int64_t chunk_index,
                               const Work& work) const {
    Copier::load_async(stage.k, inputs.qkv, chunk.first_row, inputs.shape.key_width() + work.key_col,
                       chunk.rows());
    Copier::load_async(stage.factors,
                       all_factors[chunk_index * inputs.shape.value_heads + work.col / kHeadDim]);
  }

  TIGON_INLINE void store_rows(const Results& results, const Chunk& chunk, int col) const {
    if (kWritesO) Copier::store(results.o, o, chunk.first_row, col, chunk.rows());
    if (kSaves) Copier::store(results.saved, saved, chunk.first_row, col, chunk.rows());
  }

  TIGON_INLINE void store_state(const Results& results, const Chunk& chunk, int col) const {
    if (!kSaves || (kBackward ? chunk.ends_sequence() : chunk.starts_sequence())) return;
    const int boundary_row = chunk.first_row + (kBackward ? kChunkRows : 0);
    Copier::store(results.state, boundary_states, state_row(inputs.shape, boundary_row, col), 0, kSliceCols);
  }

  // Calls body(own, stored) on the thread's part of the state, and on that of states[index], which is [any,
  // H, K, V].
  template <class Body>
  TIGON_INLINE void zip(State& state, float* states, int64_t index, int col, const Body& body) const {
    float* origin =
        states + (index * inputs.shape.value_heads + col / kHeadDim) * kHeadDim * kHeadDim + col % kHeadDim;
    TIGON_UNROLL
    for (int d = 0; d < kHeadBlocks; ++d) {
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e)
        body(state[d][e],
             origin[(d * kBlockDim + W::col(e)) * kHeadDim + W::warp_id() * kBlockDim + W::row(e)]);
    }
  }

  TIGON_INLINE void cross_boundary(State& state, const Chunk& chunk, int col) const {
    const Forks& forks = inputs.forks;
    forks.cross<kBackward>(chunk.seq, chunk.seq_start, chunk.first_row + (kBackward ? 0 : kChunkRows),
                           [&](int slot, const auto& body) { zip(state, forks.states, slot, col, body); });
  }

  TIGON_INLINE void finish_sequence(State& state, int64_t seq, int col) const {
    if (kWritesO && final_states != nullptr)
      zip(state, final_states, seq, col, [](float own, float& stored) { stored = own; });
    TIGON_UNROLL
    for (int d = 0; d < kHeadBlocks; ++d) state[d] = {};
  }

  static TIGON_INLINE void advance(State& state, const EarlyStage& early, const Stage& stage,
                                   Results& results) {
    Accumulator k_state[kChunkBlocks] = {};  // (K S)'
    Accumulator out[kChunkBlocks] = {};      // (Q S)'
    const float decay = stage.factors.gates.chunk_decay();
    TIGON_UNROLL
    for (int d = 0; d < kHeadBlocks; ++d) {
      const FragmentA block = to_bf16(state[d]);
      TIGON_UNROLL
      for (int i = 0; i < kChunkBlocks; ++i) {
        W::mma(k_state[i], block, W::load_b_transposed(stage.k, i, d));
        if (kWritesO) W::mma(out[i], block, W::load_b_transposed(early.q, i, d));
      }
      if (kSaves) W::store(block, results.state, W::warp_id(), d);
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) state[d][e] *= decay;
    }
    if constexpr (kBackward) {
      backward_step(state, k_state, early, stage, results.saved);
    } else {
      forward_step(state, k_state, out, early, stage, results);
    }
  }

  // Adds block' times the 16 rows of `tile` in the chunk's block i to the state.
  static TIGON_INLINE void add_rows(State& state, const FragmentA& block, const HeadTile& tile, int i) {
    TIGON_UNROLL
    for (int d = 0; d < kHeadBlocks; ++d) W::mma(state[d], block, W::load_b(tile, i, d));
  }

  static TIGON_INLINE void forward_step(State& state, const Accumulator (&k_state)[kChunkBlocks],
                                        Accumulator (&out)[kChunkBlocks], const EarlyStage& early,
                                        const Stage& stage, Results& results) {
    const ChunkFactors& factors = stage.factors;
    Accumulator v_new[kChunkBlocks] = {};
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      const Accumulator decay = W::broadcast_rows(factors.gates.decay, j);
      Accumulator residual = to_float(W::load_a_transposed(early.source, j, W::warp_id()));
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) residual[e] -= decay[e] * k_state[j][e];
      out[j] = times(out[j], decay);
      const FragmentA block = to_bf16(residual);
      TIGON_UNROLL
      for (int i = j; i < kChunkBlocks; ++i)
        W::mma(v_new[i], block, W::load_b_transposed(factors.blocks, 0, ChunkFactors::inverse_block(i, j)));
    }
    if (kSplitsStep) Simt::sync();
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      const FragmentA v_new_block = to_bf16(v_new[j]);
      TIGON_UNROLL
      for (int i = j; kWritesO && i < kChunkBlocks; ++i)
        W::mma(out[i], v_new_block,
               W::load_b_transposed(factors.blocks, 0, ChunkFactors::scores_block(i, j)));
      add_rows(state, to_bf16(times(v_new[j], W::broadcast_rows(factors.gates.write, j))), stage.k, j);
    }
    // The stores come last, because the compiler may not move any load ahead of one.
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      if (kWritesO) W::store_transposed(to_bf16(out[j]), results.o, j, W::warp_id());
      if (kSaves) W::store_transposed(to_bf16(v_new[j]), results.saved, j, W::warp_id());
    }
  }

  // The backward step is
  //   dVnew = P' dO + write K dS,   dV = N' dVnew,   dS += Q' (decay dO) - K' (decay dV).
  static TIGON_INLINE void backward_step(State& grad, Accumulator (&grad_v_new)[kChunkBlocks],
                                         const EarlyStage& early, const Stage& stage, SliceTile& target) {
    const ChunkFactors& factors = stage.factors;
    TIGON_UNROLL
    for (int i = 0; i < kChunkBlocks; ++i) {
      grad_v_new[i] = times(grad_v_new[i], W::broadcast_rows(factors.gates.write, i));
      const FragmentA grad_o = W::load_a_transposed(early.source, i, W::warp_id());
      TIGON_UNROLL
      for (int j = 0; j <= i; ++j)
        W::mma(grad_v_new[j], grad_o, W::load_b(factors.blocks, 0, ChunkFactors::scores_block(i, j)));
      add_rows(grad, to_bf16(times(to_float(grad_o), W::broadcast_rows(factors.gates.decay, i))), early.q, i);
    }
    if (kSplitsStep) Simt::sync();
    Accumulator grad_v[kChunkBlocks] = {};
    TIGON_UNROLL
    for (int i = 0; i < kChunkBlocks; ++i) {
      const FragmentA block = to_bf16(grad_v_new[i]);
      TIGON_UNROLL
      for (int j = 0; j <= i; ++j)
        W::mma(grad_v[j], block, W::load_b(factors.blocks, 0, ChunkFactors::inverse_block(i, j)));
    }
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      Accumulator scaled_grad_v = W::broadcast_rows(factors.gates.decay, j);
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) scaled_grad_v[e] *= -grad_v[j][e];
      add_rows(grad, to_bf16(scaled_grad_v), stage.k, j);
    }
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) W::store_transposed(to_bf16(grad_v[j]), target, j, W::warp_id());
  }
};

}  // namespace tigon::delta
