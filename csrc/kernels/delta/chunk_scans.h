// The passes that go from chunk to chunk. A warp holds 16 columns of one head's state in registers,
// transposed. Everything that it computes is then the left operand of its next product, so no warp waits for
// another's result. Other warps fetch the chunks ahead, and send out the results behind.
//
// 99 KiB cannot hold two whole chunks. So on the portable path a second barrier splits each step in halves.
// What only one half touches has a single buffer, which is filled or drained during the other half.
#pragma once

#include "kernels/delta/chunk_records.h"

namespace tigon::delta {

enum class Pass {
  outputs,    // V -> O, and the last states
  replay,     // V -> W, and the states at the seams
  both,       // those two at once
  gradients,  // from the end: O's gradient -> V's, and the states' gradients at the seams
};

TIGON_INLINE int64_t state_row(const DeltaShape& shape, int after_seam, int col) {
  return seam_before(after_seam) * shape.value_width() + col;
}

// Warps go to the four schedulers in turn. Of six, this makes the first two those that have one to
// themselves.
template <class Simt>
struct Reseated : Simt {
  static TIGON_INLINE unsigned thread() {
    const unsigned given = Simt::thread();
    return given < 4 * kLanes ? given ^ (2 * kLanes) : given;
  }
};

// A block takes one slice of one head through one span of whole samples.
template <class Given, Pass kPass>
struct Scan {
  // The backward pass has the most to move, and measures faster with its movers on all four schedulers.
  using Simt = std::conditional_t<kPass == Pass::gradients, Given, Reseated<Given>>;
  using W = Warp<Simt>;
  static constexpr int kCarriers = kSliceCols / kSide * kLanes;
  static constexpr int kMovers = 128;
  static constexpr int kThreads = kCarriers + kMovers;
  static constexpr int kResident = 1;
  static constexpr bool kSplits = Simt::kPortable;
  static constexpr int kStages = kSplits ? 2 : 3;
  static constexpr int kEarlyStages = kSplits ? 1 : kStages;
  static constexpr int kResultStages = kSplits ? 1 : 2;
  static constexpr bool kBackward = kPass == Pass::gradients;
  static constexpr bool kReads = kPass == Pass::outputs || kPass == Pass::both;
  static constexpr bool kNotes = kPass != Pass::outputs;
  using Move = Movers<Simt, kMovers, kCarriers>;
  using State = Sums[kSizeBlocks];

  // Only the first half of a step reads these.
  struct EarlyStage {
    HeadTile q;
    SliceTile source;
  };
  struct Stage {
    HeadTile k;
    Record record;
  };
  struct Results {
    SliceTile o;
    SliceTile noted;
    StateTile
        state;  // as it was before the chunk's turn. The first half writes it, and the second the others.
  };
  struct Shared {
    EarlyStage early[kEarlyStages];
    Stage stages[kStages];
    Results results[kResultStages];
  };

  DeltaInputs inputs;
  const Record* records;
  int spans;
  Matrix source;  // [T, H V]
  Matrix o;       // [T, H V]
  Matrix noted;   // [T, H V]: W, or V's gradient
  Matrix seams;
  float* finals = nullptr;

  int64_t blocks() const { return int64_t{spans} * inputs.shape.heads * kSlices; }

  TIGON_INLINE void operator()(Shared& shared, int block) const {
    const int span = block / (inputs.shape.heads * kSlices);
    const int col = block % (inputs.shape.heads * kSlices) * kSliceCols;
    const int begin = span_start(span);
    const int steps = span_start(span + 1) - begin;
    const auto number = [&](int step) { return begin + (kBackward ? steps - 1 - step : step); };
    const auto chunk_at = [&](int step) { return inputs.chunks.table[number(step)]; };
    const auto fetch_step = [&](int step) {
      if (step < steps) {
        const Chunk chunk = chunk_at(step);
        each_early_tile(shared.early[step % kEarlyStages], chunk, col, [&](auto&&... tile) {
          kSplits&& step > 0 ? Move::prefetch(tile...) : Move::fetch(tile...);
        });
        fetch(shared.stages[step % kStages], chunk, number(step), col);
      }
      Simt::commit();
    };
    const auto move_step = [&](int step) {
      fetch_step(step + kStages - 1);
      if (step > 0) {
        const Results& results = shared.results[(step - 1) % kResultStages];
        const Chunk chunk = chunk_at(step - 1);
        send_rows(results, chunk, col);
        if (!kSplits) send_state(results, chunk, col);
      }
      if (!kSplits || step == steps) return;
      const Chunk chunk = chunk_at(step);
      const Chunk next = chunk_at(smaller(step + 1, steps - 1));
      Simt::sync();
      if (step + 1 < steps)
        each_early_tile(shared.early[0], next, col, [](auto&&... tile) { Move::fetch(tile...); });
      Simt::commit();
      send_state(shared.results[0], chunk, col);
    };
    const bool moves = Simt::thread() >= kCarriers;
    for (int step = 0; moves && step < kStages - 1; ++step) fetch_step(step);

    State state = {};
    for (int step = 0; step <= steps; ++step) {
      if (moves) Simt::template await<kStages - 2>();
      Simt::sync();
      if (moves) {
        move_step(step);
      } else if (step < steps) {
        const Chunk chunk = chunk_at(step);
        advance(state, shared.early[step % kEarlyStages], shared.stages[step % kStages],
                shared.results[step % kResultStages]);
        if (kBackward ? chunk.opens() : chunk.closes()) finish_sample(state, chunk.sample, col);
      }
    }
  }

 private:
  // Spans share the chunks evenly, except that a sample stays with the span in which it opens.
  TIGON_INLINE int span_start(int span) const {
    const int used = *inputs.chunks.used;
    const int number = static_cast<int>(int64_t{used} * span / spans);
    if (number == used) return used;
    const Chunk chunk = inputs.chunks.table[number];
    return chunk.opens() ? number : number + static_cast<int>(ceil_div(chunk.end - chunk.first, kChunkRows));
  }

  TIGON_INLINE int key_col(int col) const { return col / kSize / inputs.shape.group() * kSize; }

  // Calls `body` with the arguments of Move::fetch for each tile.
  template <class Body>
  TIGON_INLINE void each_early_tile(EarlyStage& early, const Chunk& chunk, int col, const Body& body) const {
    if (kPass != Pass::replay) body(early.q, inputs.mixed, chunk.first, key_col(col), chunk.rows());
    body(early.source, source, chunk.first, col, chunk.rows());
  }

  TIGON_INLINE void fetch(Stage& stage, const Chunk& chunk, int64_t number, int col) const {
    Move::fetch(stage.k, inputs.mixed, chunk.first, inputs.shape.key_width() + key_col(col), chunk.rows());
    Move::fetch(stage.record, records[number * inputs.shape.heads + col / kSize]);
  }

  TIGON_INLINE void send_rows(const Results& results, const Chunk& chunk, int col) const {
    if (kReads) Move::send(results.o, o, chunk.first, col, chunk.rows());
    if (kNotes) Move::send(results.noted, noted, chunk.first, col, chunk.rows());
  }

  TIGON_INLINE void send_state(const Results& results, const Chunk& chunk, int col) const {
    if (!kNotes || (kBackward ? chunk.closes() : chunk.opens())) return;
    const int after_seam = chunk.first + (kBackward ? kChunkRows : 0);
    Move::send(results.state, seams, state_row(inputs.shape, after_seam, col), 0, kSliceCols);
  }

  TIGON_INLINE void finish_sample(State& state, int64_t sample, int col) const {
    if (kReads && finals != nullptr) {
      float* corner = finals + (sample * inputs.shape.heads + col / kSize) * kSize * kSize + col % kSize;
      TIGON_UNROLL
      for (int d = 0; d < kSizeBlocks; ++d) {
        TIGON_UNROLL
        for (int e = 0; e < 8; ++e)
          corner[(d * kSide + W::col(e)) * kSize + W::number() * kSide + W::row(e)] = state[d][e];
      }
    }
    TIGON_UNROLL
    for (int d = 0; d < kSizeBlocks; ++d) state[d] = {};
  }

  static TIGON_INLINE void advance(State& state, const EarlyStage& early, const Stage& stage,
                                   Results& results) {
    Sums recalled[kChunkBlocks] = {};  // (K S)'
    Sums read[kChunkBlocks] = {};      // (Q S)'
    const float kept = stage.record.scales.across_chunk();
    TIGON_UNROLL
    for (int d = 0; d < kSizeBlocks; ++d) {
      const Left block = narrowed(state[d]);
      TIGON_UNROLL
      for (int i = 0; i < kChunkBlocks; ++i) {
        W::add_product(recalled[i], block, W::right_transposed(stage.k, i, d));
        if (kReads) W::add_product(read[i], block, W::right_transposed(early.q, i, d));
      }
      if (kNotes) W::store(block, results.state, W::number(), d);
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) state[d][e] *= kept;
    }
    if constexpr (kBackward) {
      unwind(state, recalled, early, stage, results.noted);
    } else {
      write(state, recalled, read, early, stage, results);
    }
  }

  // state += block' times the rows of `tile` that belong to block i of the chunk.
  static TIGON_INLINE void add_rows(State& state, const Left& block, const HeadTile& tile, int i) {
    TIGON_UNROLL
    for (int d = 0; d < kSizeBlocks; ++d) W::add_product(state[d], block, W::right(tile, i, d));
  }

  static TIGON_INLINE void write(State& state, const Sums (&recalled)[kChunkBlocks],
                                 Sums (&read)[kChunkBlocks], const EarlyStage& early, const Stage& stage,
                                 Results& results) {
    const Record& record = stage.record;
    Sums errors[kChunkBlocks] = {};
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      const Sums kept = W::by_column(record.scales.kept, j);
      Sums rest = widened(W::left_transposed(early.source, j, W::number()));
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) rest[e] -= kept[e] * recalled[j][e];
      read[j] = times(read[j], kept);
      const Left block = narrowed(rest);
      TIGON_UNROLL
      for (int i = j; i < kChunkBlocks; ++i)
        W::add_product(errors[i], block, W::right_transposed(record.blocks, 0, Record::of_inverse(i, j)));
    }
    if (kSplits) Simt::sync();
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      const Left error = narrowed(errors[j]);
      TIGON_UNROLL
      for (int i = j; kReads && i < kChunkBlocks; ++i)
        W::add_product(read[i], error, W::right_transposed(record.blocks, 0, Record::of_scores(i, j)));
      add_rows(state, narrowed(times(errors[j], W::by_column(record.scales.written, j))), stage.k, j);
    }
    // Stores come last, since no load may be moved ahead of one.
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      if (kReads) W::store_transposed(narrowed(read[j]), results.o, j, W::number());
      if (kNotes) W::store_transposed(narrowed(errors[j]), results.noted, j, W::number());
    }
  }

  // With D for a gradient: DW = P'DO + written K DS, DV = N'DW, and DS gains Q'(kept DO) - K'(kept DV).
  static TIGON_INLINE void unwind(State& grad, Sums (&grad_errors)[kChunkBlocks], const EarlyStage& early,
                                  const Stage& stage, SliceTile& target) {
    const Record& record = stage.record;
    TIGON_UNROLL
    for (int i = 0; i < kChunkBlocks; ++i) {
      grad_errors[i] = times(grad_errors[i], W::by_column(record.scales.written, i));
      const Left grad_o = W::left_transposed(early.source, i, W::number());
      TIGON_UNROLL
      for (int j = 0; j <= i; ++j)
        W::add_product(grad_errors[j], grad_o, W::right(record.blocks, 0, Record::of_scores(i, j)));
      add_rows(grad, narrowed(times(widened(grad_o), W::by_column(record.scales.kept, i))), early.q, i);
    }
    if (kSplits) Simt::sync();
    Sums grad_v[kChunkBlocks] = {};
    TIGON_UNROLL
    for (int i = 0; i < kChunkBlocks; ++i) {
      const Left block = narrowed(grad_errors[i]);
      TIGON_UNROLL
      for (int j = 0; j <= i; ++j)
        W::add_product(grad_v[j], block, W::right(record.blocks, 0, Record::of_inverse(i, j)));
    }
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      Sums taken = W::by_column(record.scales.kept, j);
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) taken[e] *= -grad_v[j][e];
      add_rows(grad, narrowed(taken), stage.k, j);
    }
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) W::store_transposed(narrowed(grad_v[j]), target, j, W::number());
  }
};

}  // namespace tigon::delta
