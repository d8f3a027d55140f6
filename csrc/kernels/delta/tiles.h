// Tiles in shared memory, and warp-level MMAs on their 16 x 16 blocks.
//
// The kernels reach the hardware only through a type `Simt`, so that tests can run them on the CPU. It has
//   thread(), sync(), shuffle(value, lane)         threadIdx.x, the block's barrier, __shfl_sync
//   ldmatrix<kTransposed>, stmatrix<kTransposed>   ldmatrix.x4 and stmatrix.x4
//   mma(acc, a, b)                                 mma.m16n8k16, in bf16 with fp32 accumulators
//   cp_async(to, from, valid)                      cp.async of 16 bytes, or of zeros if not valid
//   cp_async_commit(), cp_async_wait<kPending>()   cp.async.commit_group and cp.async.wait_group
//   prefetch(address)                              prefetch.global.L2
//   kPortable                                      whether to avoid stmatrix and fit in 99 KiB
#pragma once

#include "core/access.h"
#include "kernels/delta/chunked.h"

namespace tigon::delta {

constexpr int kLanes = 32;
constexpr int kBlockDim = 16;
constexpr int kHeadDim = kChunkedDeltaHeadDim;
constexpr int kChunkBlocks = kChunkRows / kBlockDim;
constexpr int kHeadBlocks = kHeadDim / kBlockDim;
// A value head is split into slices of this many columns. A scan's thread block carries one slice, and so
// does a pipeline stage of ChunkGradients.
constexpr int kSliceCols = 32;
constexpr int kSlices = kHeadDim / kSliceCols;

using Vector = Pack<uint32_t, 4>;
constexpr int kVectorCols = sizeof(Vector) / sizeof(BFloat16);

// The padding puts the vectors of eight adjacent rows in different banks.
template <int kRows, int kCols>
struct alignas(Vector) Tile {
  BFloat16 values[kRows][kCols + kVectorCols];
};
using HeadTile = Tile<kChunkRows, kHeadDim>;
using SliceTile = Tile<kChunkRows, kSliceCols>;
using StateTile = Tile<kSliceCols, kHeadDim>;

// A lane holds eight elements of a block, at the positions that Warp::row and Warp::col give. Accumulator
// holds them in fp32, and FragmentA as pairs of bf16. FragmentB is the other operand of an MMA, in the order
// that the instruction expects.
using Accumulator = Floats<8>;
struct FragmentA {
  uint32_t pairs[4];
};
struct FragmentB {
  uint32_t pairs[4];
};

template <class Operand>
TIGON_INLINE Accumulator to_float(const Operand& operand) {
  Accumulator acc;
  TIGON_UNROLL
  for (int i = 0; i < 8; i += 2) {
    acc[i] = bit_cast<float>(operand.pairs[i / 2] << 16);
    acc[i + 1] = bit_cast<float>(operand.pairs[i / 2] & 0xffff0000U);
  }
  return acc;
}

TIGON_INLINE FragmentA to_bf16(const Accumulator& acc) {
  FragmentA fragment;
  TIGON_UNROLL
  for (int i = 0; i < 8; i += 2) fragment.pairs[i / 2] = narrow_pair(acc[i], acc[i + 1]);
  return fragment;
}

TIGON_INLINE Accumulator times(Accumulator acc, const Accumulator& scale) {
  TIGON_UNROLL
  for (int i = 0; i < 8; ++i) acc[i] *= scale[i];
  return acc;
}

// Warp-level operations. A block is addressed by its row and column in the tile, counted in blocks. The
// `_transposed` forms load or store the transpose of the block at that position.
template <class Simt>
struct Warp {
  static TIGON_INLINE int warp_id() { return Simt::thread() / kLanes; }
  static TIGON_INLINE int lane() { return Simt::thread() % kLanes; }
  static TIGON_INLINE int row(int element) { return lane() / 4 + element / 2 % 2 * 8; }
  static TIGON_INLINE int col(int element) { return lane() % 4 * 2 + element % 2 + element / 4 * 8; }

  template <class T>
  static TIGON_INLINE FragmentA load_a(const T& tile, int block_row, int block_col) {
    return load<FragmentA, false>(col_major_address(tile, block_row, block_col));
  }
  template <class T>
  static TIGON_INLINE FragmentA load_a_transposed(const T& tile, int block_row, int block_col) {
    return load<FragmentA, true>(row_major_address(tile, block_row, block_col));
  }
  template <class T>
  static TIGON_INLINE FragmentB load_b(const T& tile, int block_row, int block_col) {
    return load<FragmentB, true>(col_major_address(tile, block_row, block_col));
  }
  template <class T>
  static TIGON_INLINE FragmentB load_b_transposed(const T& tile, int block_row, int block_col) {
    return load<FragmentB, false>(row_major_address(tile, block_row, block_col));
  }
  template <class T>
  static TIGON_INLINE void store(const FragmentA& block, T& tile, int block_row, int block_col) {
    if constexpr (Simt::kPortable) {
      TIGON_UNROLL
      for (int e = 0; e < 8; e += 2) {
        *reinterpret_cast<uint32_t*>(
            &tile.values[block_row * kBlockDim + row(e)][block_col * kBlockDim + col(e)]) =
            block.pairs[e / 2];
      }
    } else {
      Simt::template stmatrix<false>(block.pairs, col_major_address(tile, block_row, block_col));
    }
  }
  template <class T>
  static TIGON_INLINE void store_transposed(const FragmentA& block, T& tile, int block_row, int block_col) {
    if constexpr (Simt::kPortable) {
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        tile.values[block_row * kBlockDim + col(e)][block_col * kBlockDim + row(e)] = {
            static_cast<uint16_t>(block.pairs[e / 2] >> e % 2 * 16)};
      }
    } else {
      Simt::template stmatrix<true>(block.pairs, row_major_address(tile, block_row, block_col));
    }
  }

  static TIGON_INLINE void mma(Accumulator& acc, const FragmentA& a, const FragmentB& b) {
    Simt::mma(&acc[0], a.pairs, &b.pairs[0]);
    Simt::mma(&acc[4], a.pairs, &b.pairs[2]);
  }

  // Returns a block in which every row is the given 16 elements of `vector`.
  static TIGON_INLINE Accumulator broadcast_rows(const float (&vector)[kChunkRows], int block) {
    Accumulator result;
    TIGON_UNROLL
    for (int i = 0; i < 8; i += 2) {
      const auto pair = *reinterpret_cast<const Pack<float, 2>*>(&vector[block * kBlockDim + col(i)]);
      result[i] = pair.values[0];
      result[i + 1] = pair.values[1];
    }
    return result;
  }

  // These sum over the lanes that share a row of a block, over those that share a column, and over the whole
  // warp.
  static TIGON_INLINE float sum_along_row(float value) { return butterfly<1, 4>(value); }
  static TIGON_INLINE float sum_along_column(float value) { return butterfly<4, kLanes>(value); }
  static TIGON_INLINE float sum(float value) { return butterfly<1, kLanes>(value); }

  // Sums over the lanes before this one, or over those after it if kDirection is 1.
  template <int kDirection = -1>
  static TIGON_INLINE float exclusive_scan(float value) {
    float total = neighbour(value, kDirection);
    TIGON_UNROLL
    for (int step = 1; step < kLanes; step *= 2) total += neighbour(total, kDirection * step);
    return total;
  }

 private:
  // Lanes 8m to 8m + 7 give the row addresses of a block's m-th 8 x 8 matrix. The four matrices are numbered
  // in column-major or row-major order.
  template <class T>
  static TIGON_INLINE auto* col_major_address(T& tile, int block_row, int block_col) {
    return &tile.values[block_row * kBlockDim + lane() % 16][block_col * kBlockDim + lane() / 16 * 8];
  }
  template <class T>
  static TIGON_INLINE auto* row_major_address(T& tile, int block_row, int block_col) {
    return &tile.values[block_row * kBlockDim + lane() % 8 + lane() / 16 * 8]
                       [block_col * kBlockDim + lane() / 8 % 2 * 8];
  }

  template <class Operand, bool kTransposed>
  static TIGON_INLINE Operand load(const BFloat16* row) {
    Operand operand;
    Simt::template ldmatrix<kTransposed>(operand.pairs, row);
    return operand;
  }

  template <int kFirst, int kEnd>
  static TIGON_INLINE float butterfly(float value) {
    TIGON_UNROLL
    for (int step = kFirst; step < kEnd; step *= 2) value += Simt::shuffle(value, lane() ^ step);
    return value;
  }

  static TIGON_INLINE float neighbour(float value, int distance) {
    const int source = lane() + distance;
    const float found = Simt::shuffle(value, source & (kLanes - 1));
    return source >= 0 && source < kLanes ? found : 0.0F;
  }
};

// Copies tiles between shared and global memory, using threads kFirst to kFirst + kThreads - 1 of the block.
template <class Simt, int kThreads, int kFirst = 0>
struct TileCopier {
  // Starts an asynchronous copy of `rows` rows from (row, col). The tile's other rows are filled with zeros.
  template <int kRows, int kCols>
  static TIGON_INLINE void load_async(Tile<kRows, kCols>& tile, const Matrix& matrix, int64_t row, int col,
                                      int rows) {
    const BFloat16* origin = matrix.at<BFloat16>(row, col);
    for_each_vector<kRows, kCols>([&](int tile_row, int tile_col) {
      const bool valid = tile_row < rows;
      Simt::cp_async(&tile.values[tile_row][tile_col],
                     origin + (valid ? offset_of(matrix, tile_row, tile_col) : 0), valid);
    });
  }

  // Prefetches into L2 what `load_async` would copy.
  template <int kRows, int kCols>
  static TIGON_INLINE void prefetch(const Tile<kRows, kCols>& /*tile*/, const Matrix& matrix, int64_t row,
                                    int col, int rows) {
    constexpr int kLineCols = 64;
    constexpr int kLines = ceil_div(kCols, kLineCols);
    static_assert(kRows * kLines <= kThreads);
    const int thread = Simt::thread() - kFirst;
    if (thread / kLines < rows)
      Simt::prefetch(matrix.at<BFloat16>(row + thread / kLines, col + thread % kLines * kLineCols));
  }

  template <class T>
  static TIGON_INLINE void load_async(T& to, const T& from) {
    for_each_vector<T>([&](int index) {
      Simt::cp_async(reinterpret_cast<Vector*>(&to) + index, reinterpret_cast<const Vector*>(&from) + index,
                     true);
    });
  }

  template <int kRows, int kCols>
  static TIGON_INLINE void store(const Tile<kRows, kCols>& tile, const Matrix& matrix, int64_t row, int col,
                                 int rows) {
    BFloat16* origin = matrix.at<BFloat16>(row, col);
    for_each_vector<kRows, kCols>([&](int tile_row, int tile_col) {
      const Vector vector = *reinterpret_cast<const Vector*>(&tile.values[tile_row][tile_col]);
      if (tile_row < rows)
        *reinterpret_cast<Vector*>(origin + offset_of(matrix, tile_row, tile_col)) = vector;
    });
  }

  template <class T>
  static TIGON_INLINE void store(const T& from, T& to) {
    for_each_vector<T>([&](int index) {
      reinterpret_cast<Vector*>(&to)[index] = reinterpret_cast<const Vector*>(&from)[index];
    });
  }

 private:
  // Offsets within a tile take 32 bits, and far fewer instructions than 64 would.
  static TIGON_INLINE unsigned offset_of(const Matrix& matrix, unsigned tile_row, unsigned tile_col) {
    return tile_row * static_cast<unsigned>(matrix.stride) + tile_col;
  }

  template <int kRows, int kCols, class Body>
  static TIGON_INLINE void for_each_vector(const Body& body) {
    constexpr int kVectorsPerRow = kCols / kVectorCols;
    constexpr int kRowsPerPass = kThreads / kVectorsPerRow;
    static_assert(kThreads % kVectorsPerRow == 0 && kRows % kRowsPerPass == 0);
    const unsigned thread = (Simt::thread() - kFirst) % kThreads;
    TIGON_UNROLL
    for (int first = 0; first < kRows; first += kRowsPerPass)
      body(first + thread / kVectorsPerRow, thread % kVectorsPerRow * kVectorCols);
  }

  template <class T, class Body>
  static TIGON_INLINE void for_each_vector(const Body& body) {
    constexpr int kVectors = sizeof(T) / sizeof(Vector);
    static_assert(alignof(T) == sizeof(Vector));
    TIGON_UNROLL
    for (int first = 0; first < kVectors; first += kThreads) {
      const int index = first + Simt::thread() - kFirst;
      if (index < kVectors) body(index);
    }
  }
};

}  // namespace tigon::delta
