// Computes the parts of a chunk that do not depend on the state: P, N and the gates of chunked.h. All chunks
// run in parallel here, which leaves little work for the sequential scans.
#pragma once

#include "kernels/delta/tiles.h"

namespace tigon::delta {

// The gates of one head and chunk. Rows past the end of a short chunk have g = 0 and beta = 0.
struct alignas(Vector) ChunkGates {
  float g_cumsum[kChunkRows];  // c in chunked.h
  float beta[kChunkRows];
  float decay[kChunkRows];
  float write[kChunkRows];

  TIGON_INLINE float chunk_decay() const { return decay[kChunkRows - 1]; }

  // Returns one block of E. The code does not branch, so entries above the diagonal are finite but
  // meaningless.
  template <class W>
  TIGON_INLINE Accumulator pair_decay(int block_row, int block_col) const {
    const Accumulator col_cumsum = W::broadcast_rows(g_cumsum, block_col);
    Accumulator block = W::broadcast_rows(beta, block_col);
    TIGON_UNROLL
    for (int e = 0; e < 8; ++e)
      block[e] *= exponential(smaller(g_cumsum[block_row * kBlockDim + W::row(e)] - col_cumsum[e], 0.0F));
    return block;
  }
};

struct ChunkFactors {
  static constexpr int kTriangleBlocks = kChunkBlocks * (kChunkBlocks + 1) / 2;
  // These give the positions in `blocks` of block (i, j <= i) of P and of N.
  static TIGON_INLINE int scores_block(int i, int j) { return i * (i + 1) / 2 + j; }
  static TIGON_INLINE int inverse_block(int i, int j) { return kTriangleBlocks + scores_block(i, j); }

  Tile<kBlockDim, 2 * kTriangleBlocks * kBlockDim> blocks;
  ChunkGates gates;
};
static_assert(sizeof(ChunkFactors) == kDeltaFactorsBytes);

// Each thread block computes the factors of one head and chunk.
template <class Simt>
struct PrepareChunk {
  using W = Warp<Simt>;
  static constexpr int kThreads = kChunkBlocks * kLanes;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kHalf = kLanes;
  static_assert(2 * kHalf == kChunkRows);

  // Row j holds column j of the matrix to invert. The padding spreads a warp's writes over the banks.
  using Columns = float[kChunkRows][kChunkRows + 4];
  struct SharedStorage {
    union {
      HeadTile q;
      Columns columns;
    };
    union {
      HeadTile k;
      Columns inverse;  // the columns of N, in fp32
    };
    ChunkFactors factors;
  };

  DeltaInputs inputs;
  ChunkFactors* all_factors;

  int64_t blocks() const { return inputs.chunks.capacity * inputs.shape.value_heads; }

  TIGON_INLINE void operator()(SharedStorage& shared, int block) const {
    using Copier = TileCopier<Simt, kThreads>;
    const Chunk chunk = inputs.chunks.table[block / inputs.shape.value_heads];
    if (chunk.rows() == 0) return;
    const int head = block % inputs.shape.value_heads;
    const int col = head / inputs.shape.group() * kHeadDim;
    Copier::load_async(shared.q, inputs.qkv, chunk.first_row, col, chunk.rows());
    Copier::load_async(shared.k, inputs.qkv, chunk.first_row, inputs.shape.key_width() + col, chunk.rows());
    Simt::cp_async_commit();
    if (W::warp_id() == 0) compute_gates(shared.factors.gates, chunk, head);
    Simt::template cp_async_wait<0>();
    Simt::sync();

    // The warps have unequal work, so their roles rotate from block to block to balance the warp schedulers.
    const int role = (W::warp_id() + block / inputs.shape.value_heads) % kChunkBlocks;
    compute_scores(shared, role);
    Simt::sync();
    if (role < 2) invert_diagonal_block(shared, role * kHalf);
    Simt::sync();
    invert_off_diagonal_block(shared, role);
    Simt::sync();
    Copier::store(shared.factors, all_factors[block]);
  }

 private:
  TIGON_INLINE void compute_gates(ChunkGates& gates, const Chunk& chunk, int head) const {
    // The exponential of this is already 0 in fp32. A lower value would only cost the cumulative sum its
    // precision.
    constexpr float kMinG = -104.0F;
    const int first = 2 * W::lane();
    float g[2] = {};
    float beta[2] = {};
    TIGON_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (first + i >= chunk.rows()) continue;
      const float* token_gates = inputs.gates.at<float>(chunk.first_row + first + i, head);
      beta[i] = token_gates[0];
      g[i] = larger(token_gates[inputs.shape.value_heads], kMinG);
    }
    const float before = W::exclusive_scan(g[0] + g[1]);
    const float after = W::template exclusive_scan<1>(g[0] + g[1]);
    TIGON_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float g_cumsum = before + g[0] + (i == 1 ? g[1] : 0.0F);
      gates.g_cumsum[first + i] = g_cumsum;
      gates.beta[first + i] = beta[i];
      gates.decay[first + i] = exponential(g_cumsum);
      gates.write[first + i] = exponential(after + (i == 0 ? g[1] : 0.0F)) * beta[i];
    }
  }

  // Computes 16 rows of P and of the matrix to invert.
  static TIGON_INLINE void compute_scores(SharedStorage& shared, int row_block) {
    Accumulator scores[kChunkBlocks] = {};
    Accumulator kkt[kChunkBlocks] = {};
    TIGON_UNROLL
    for (int k_block = 0; k_block < kHeadBlocks; ++k_block) {
      const FragmentA q = W::load_a(shared.q, row_block, k_block);
      const FragmentA k = W::load_a(shared.k, row_block, k_block);
      TIGON_UNROLL
      for (int j = 0; j < kChunkBlocks; ++j) {
        if (j > row_block) continue;
        const FragmentB k_earlier = W::load_b_transposed(shared.k, j, k_block);
        W::mma(scores[j], q, k_earlier);
        W::mma(kkt[j], k, k_earlier);
      }
    }
    Simt::sync();  // `columns` overwrites q.
    TIGON_UNROLL
    for (int j = 0; j < kChunkBlocks; ++j) {
      if (j > row_block) continue;
      Accumulator pair_decays = shared.factors.gates.template pair_decay<W>(row_block, j);
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e)
        pair_decays[e] = j < row_block || W::col(e) <= W::row(e) ? pair_decays[e] : 0.0F;
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e)
        shared.columns[j * kBlockDim + W::col(e)][row_block * kBlockDim + W::row(e)] =
            kkt[j][e] * pair_decays[e];
      W::store(to_bf16(times(scores[j], pair_decays)), shared.factors.blocks, 0,
               ChunkFactors::scores_block(row_block, j));
    }
  }

  // Calls body(i, values[i]) for each i below kCount, using 16-byte loads.
  template <int kCount, class Body>
  static TIGON_INLINE void for_each_value(const float* values, const Body& body) {
    TIGON_UNROLL
    for (int first = 0; first < kCount; first += 4) {
      const auto four = *reinterpret_cast<const Pack<float, 4>*>(values + first);
      TIGON_UNROLL
      for (int i = 0; i < 4; ++i) body(first + i, four.values[i]);
    }
  }

  static TIGON_INLINE void set_inverse(ChunkFactors& factors, int row, int col, float value) {
    factors.blocks
        .values[row % kBlockDim][ChunkFactors::inverse_block(row / kBlockDim, 0) * kBlockDim + col] =
        narrow<BFloat16>(value);
  }

  // Inverts one of the two diagonal 32 x 32 blocks. Each lane computes a column by forward substitution,
  // which is stable where a Neumann series is not.
  static TIGON_INLINE void invert_diagonal_block(SharedStorage& shared, int first) {
    float x[kHalf];
    TIGON_UNROLL
    for (int i = 0; i < kHalf; ++i) x[i] = i == W::lane() ? 1.0F : 0.0F;
    TIGON_UNROLL
    for (int j = 0; j < kHalf; ++j) {
      for_each_value<kHalf>(&shared.columns[first + j][first], [&](int i, float factor) {
        if (i > j) x[i] -= factor * x[j];
      });
    }
    TIGON_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      shared.inverse[first + W::lane()][first + i] = x[i];
      if (W::lane() / kBlockDim <= i / kBlockDim)
        set_inverse(shared.factors, first + i, first + W::lane(), x[i]);
    }
  }

  // Computes the off-diagonal block N21 = -N22 A21 N11, where A is the matrix to invert. Each warp takes 8
  // rows, and each lane one column.
  static TIGON_INLINE void invert_off_diagonal_block(SharedStorage& shared, int role) {
    constexpr int kRows = kHalf / kChunkBlocks;
    const int first = kHalf + role * kRows;
    float* column = shared.inverse[W::lane()];
    float a21_n11[kRows] = {};
    for_each_value<kHalf>(column, [&](int j, float factor) {
      for_each_value<kRows>(&shared.columns[j][first],
                            [&](int i, float value) { a21_n11[i] += value * factor; });
    });
    TIGON_UNROLL
    for (int i = 0; i < kRows; ++i) column[first + i] = a21_n11[i];
    Simt::sync();
    float n21[kRows] = {};
    for_each_value<kHalf>(column + kHalf, [&](int j, float factor) {
      for_each_value<kRows>(&shared.inverse[kHalf + j][first],
                            [&](int i, float value) { n21[i] -= value * factor; });
    });
    TIGON_UNROLL
    for (int i = 0; i < kRows; ++i) set_inverse(shared.factors, first + i, W::lane(), n21[i]);
  }
};

}  // namespace tigon::delta
