// Everything about a chunk that does not depend on the state, so that the scans have little left to do.
#pragma once

#include "kernels/delta/tiles.h"

namespace tigon::delta {

// Rows past a short chunk's end have g = 0 and beta = 0.
struct alignas(Piece) Scales {
  float log_kept[kChunkRows];  // c
  float beta[kChunkRows];
  float kept[kChunkRows];
  float written[kChunkRows];

  TIGON_INLINE float across_chunk() const { return kept[kChunkRows - 1]; }

  // A warp's block of E. It has no branch, so what lies above the diagonal is finite but means nothing.
  template <class W>
  TIGON_INLINE Sums between(int down, int across) const {
    const Sums earlier = W::by_column(log_kept, across);
    Sums block = W::by_column(beta, across);
    TIGON_UNROLL
    for (int e = 0; e < 8; ++e)
      block[e] *= exponential(smaller(log_kept[down * kSide + W::row(e)] - earlier[e], 0.0F));
    return block;
  }
};

struct Record {
  static constexpr int kTriangleBlocks = kChunkBlocks * (kChunkBlocks + 1) / 2;
  // Where blocks (i, j <= i) of P and N lie in `blocks`.
  static TIGON_INLINE int of_scores(int i, int j) { return i * (i + 1) / 2 + j; }
  static TIGON_INLINE int of_inverse(int i, int j) { return kTriangleBlocks + of_scores(i, j); }

  Tile<kSide, 2 * kTriangleBlocks * kSide> blocks;
  Scales scales;
};
static_assert(sizeof(Record) == kDeltaRecordBytes);

// A block makes one head's record of one chunk.
template <class Simt>
struct MakeRecords {
  using W = Warp<Simt>;
  static constexpr int kThreads = kChunkBlocks * kLanes;
  static constexpr int kResident = 4;
  static constexpr int kHalf = kLanes;
  static_assert(2 * kHalf == kChunkRows);

  // Row j is column j of the matrix to invert. The padding spreads a warp's writes over the banks.
  using Columns = float[kChunkRows][kChunkRows + 4];
  struct Shared {
    union {
      HeadTile q;
      Columns columns;
    };
    union {
      HeadTile k;
      Columns inverse;  // of N, in fp32
    };
    Record record;
  };

  DeltaInputs inputs;
  Record* records;

  int64_t blocks() const { return inputs.chunks.slots * inputs.shape.heads; }

  TIGON_INLINE void operator()(Shared& shared, int block) const {
    using Move = Movers<Simt, kThreads>;
    const Chunk chunk = inputs.chunks.table[block / inputs.shape.heads];
    if (chunk.rows() == 0) return;
    const int head = block % inputs.shape.heads;
    const int col = head / inputs.shape.group() * kSize;
    Move::fetch(shared.q, inputs.mixed, chunk.first, col, chunk.rows());
    Move::fetch(shared.k, inputs.mixed, chunk.first, inputs.shape.key_width() + col, chunk.rows());
    Simt::commit();
    if (W::number() == 0) find_scales(shared.record.scales, chunk, head);
    Simt::template await<0>();
    Simt::sync();

    // Warps have unequal work, so their roles turn from block to block to spread it over the schedulers.
    const int role = (W::number() + block / inputs.shape.heads) % kChunkBlocks;
    weigh_pairs(shared, role);
    Simt::sync();
    if (role < 2) invert_half(shared, role * kHalf);
    Simt::sync();
    join_halves(shared, role);
    Simt::sync();
    Move::send(shared.record, records[block]);
  }

 private:
  TIGON_INLINE void find_scales(Scales& scales, const Chunk& chunk, int head) const {
    // exp of this is already 0 in fp32. Anything lower would only cost the running sum its precision.
    constexpr float kLeastG = -104.0F;
    const int first = 2 * W::lane();
    float g[2] = {};
    float beta[2] = {};
    TIGON_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (first + i >= chunk.rows()) continue;
      const float* gates = inputs.gates.at<float>(chunk.first + first + i, head);
      beta[i] = gates[0];
      g[i] = larger(gates[inputs.shape.heads], kLeastG);
    }
    const float before = W::sum_of_others(g[0] + g[1]);
    const float after = W::template sum_of_others<1>(g[0] + g[1]);
    TIGON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float log_kept = before + g[0] + (i == 1 ? g[1] : 0.0F);
      scales.log_kept[first + i] = log_kept;
      scales.beta[first + i] = beta[i];
      scales.kept[first + i] = exponential(log_kept);
      scales.written[first + i] = exponential(after + (i == 0 ? g[1] : 0.0F)) * beta[i];
    }
  }

  // One strip of P, and of the matrix to invert.
  static TIGON_INLINE void weigh_pairs(Shared& shared, int strip) {
    Sums scores[kChunkBlocks] = {};
    Sums overlaps[kChunkBlocks] = {};
    TIGON_UNROLL
    for (int depth = 0; depth < kSizeBlocks; ++depth) {
      const Left q = W::left(shared.q, strip, depth);
      const Left k = W::left(shared.k, strip, depth);
      TIGON_UNROLL
      for (int j = 0; j < kChunkBlocks; ++j) {
        if (j > strip) continue;
        const Right earlier = W::right_transposed(shared.k, j, depth);
        W::add_product(scores[j], q, earlier);
        W::add_product(overlaps[j], k, earlier);
      }
    }
    Simt::sync();  // `columns` takes q's place.
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      if (j > strip) continue;
      Sums weights = shared.record.scales.template between<W>(strip, j);
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) weights[e] = j < strip || W::col(e) <= W::row(e) ? weights[e] : 0.0F;
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e)
        shared.columns[j * kSide + W::col(e)][strip * kSide + W::row(e)] = overlaps[j][e] * weights[e];
      W::store(narrowed(times(scores[j], weights)), shared.record.blocks, 0, Record::of_scores(strip, j));
    }
  }

  // Calls body(i, values[i]) for i below kCount, with loads of 16 bytes.
  template <int kCount, class Body>
  static TIGON_INLINE void each_of(const float* values, const Body& body) {
    TIGON_UNROLL
    for (int first = 0; first < kCount; first += 4) {
      const auto four = *reinterpret_cast<const Pack<float, 4>*>(values + first);
      TIGON_UNROLL
      for (int i = 0; i < 4; ++i) body(first + i, four.values[i]);
    }
  }

  static TIGON_INLINE void set_inverse(Record& record, int row, int col, float value) {
    record.blocks.values[row % kSide][Record::of_inverse(row / kSide, 0) * kSide + col] =
        narrow<BFloat16>(value);
  }

  // Each lane finds a column of one of N's two halves on the diagonal by substitution, which is stable where
  // a series in the matrix's powers is not.
  static TIGON_INLINE void invert_half(Shared& shared, int first) {
    float x[kHalf];
    TIGON_UNROLL
    for (int i = 0; i < kHalf; ++i) x[i] = i == W::lane() ? 1.0F : 0.0F;
    TIGON_UNROLL
    for (int j = 0; j < kHalf; ++j) {
      each_of<kHalf>(&shared.columns[first + j][first], [&](int i, float factor) {
        if (i > j) x[i] -= factor * x[j];
      });
    }
    TIGON_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      shared.inverse[first + W::lane()][first + i] = x[i];
      if (W::lane() / kSide <= i / kSide) set_inverse(shared.record, first + i, first + W::lane(), x[i]);
    }
  }

  // The half below them is -N22 A21 N11, where A is the matrix to invert. A warp has 8 rows, and a lane a
  // column.
  static TIGON_INLINE void join_halves(Shared& shared, int role) {
    constexpr int kRows = kHalf / kChunkBlocks;
    const int first = kHalf + role * kRows;
    float* column = shared.inverse[W::lane()];
    float through[kRows] = {};
    each_of<kHalf>(column, [&](int j, float factor) {
      each_of<kRows>(&shared.columns[j][first], [&](int i, float value) { through[i] += value * factor; });
    });
    TIGON_UNROLL
    for (int i = 0; i < kRows; ++i) column[first + i] = through[i];
    Simt::sync();
    float joined[kRows] = {};
    each_of<kHalf>(column + kHalf, [&](int j, float factor) {
      each_of<kRows>(&shared.inverse[kHalf + j][first],
                     [&](int i, float value) { joined[i] -= value * factor; });
    });
    TIGON_UNROLL
    for (int i = 0; i < kRows; ++i) set_inverse(shared.record, first + i, W::lane(), joined[i]);
  }
};

}  // namespace tigon::delta
