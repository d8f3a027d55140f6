// Tiles in shared memory, and a warp's products of their 16 x 16 blocks.
//
// Kernels reach the hardware only through a type `Simt`, so that tests can run them on the CPU. It has
//   thread(), sync(), shuffle(value, lane)             threadIdx.x, a block's barrier, __shfl_sync
//   load_matrices<kTransposed>, store_matrices<...>    ldmatrix.x4 and stmatrix.x4
//   mma(sums, a, b)                                    mma.m16n8k16, in bf16 with fp32 sums
//   copy(to, from, real), commit(), await<kPending>()  cp.async of 16 bytes, or of zeros if not real
//   prefetch(address)                                  prefetch.global.L2
//   kPortable                                          whether to do without stmatrix, and fit in 99 KiB
#pragma once

#include "core/access.h"
#include "kernels/delta/chunked.h"

namespace tigon::delta {

constexpr int kLanes = 32;
constexpr int kSide = 16;
constexpr int kSize = kChunkedDeltaSize;
constexpr int kChunkBlocks = kChunkRows / kSide;
constexpr int kSizeBlocks = kSize / kSide;
constexpr int kSliceCols =
    32;  // of a value head: what a scan carries, and what a stage of the gradients holds
constexpr int kSlices = kSize / kSliceCols;

using Piece = Pack<uint32_t, 4>;
constexpr int kPieceCols = sizeof(Piece) / sizeof(BFloat16);

// The padding puts the pieces of eight neighbouring rows in different banks.
template <int kRows, int kCols>
struct alignas(Piece) Tile {
  BFloat16 values[kRows][kCols + kPieceCols];
};
using HeadTile = Tile<kChunkRows, kSize>;
using SliceTile = Tile<kChunkRows, kSliceCols>;
using StateTile = Tile<kSliceCols, kSize>;

// A lane's eight elements of a block, which Warp::row and Warp::col place. Sums holds them in fp32, and Left
// as pairs of bf16. Right is the other operand of a product, in the order that mma wants.
using Sums = Floats<8>;
struct Left {
  uint32_t pairs[4];
};
struct Right {
  uint32_t pairs[4];
};

template <class Operand>
TIGON_INLINE Sums widened(const Operand& operand) {
  Sums sums;
  TIGON_UNROLL
  for (int i = 0; i < 8; i += 2) {
    sums[i] = bit_cast<float>(operand.pairs[i / 2] << 16);
    sums[i + 1] = bit_cast<float>(operand.pairs[i / 2] & 0xffff0000U);
  }
  return sums;
}

TIGON_INLINE Left narrowed(const Sums& sums) {
  Left left;
  TIGON_UNROLL
  for (int i = 0; i < 8; i += 2) left.pairs[i / 2] = narrow_pair(sums[i], sums[i + 1]);
  return left;
}

TIGON_INLINE Sums times(Sums sums, const Sums& factors) {
  TIGON_UNROLL
  for (int i = 0; i < 8; ++i) sums[i] *= factors[i];
  return sums;
}

// Blocks are named by their place in the tile, counted in blocks. The `_transposed` forms give or take the
// transpose of the block that lies there.
template <class Simt>
struct Warp {
  static TIGON_INLINE int number() { return Simt::thread() / kLanes; }
  static TIGON_INLINE int lane() { return Simt::thread() % kLanes; }
  static TIGON_INLINE int row(int element) { return lane() / 4 + element / 2 % 2 * 8; }
  static TIGON_INLINE int col(int element) { return lane() % 4 * 2 + element % 2 + element / 4 * 8; }

  template <class T>
  static TIGON_INLINE Left left(const T& tile, int down, int across) {
    return load<Left, false>(downward(tile, down, across));
  }
  template <class T>
  static TIGON_INLINE Left left_transposed(const T& tile, int down, int across) {
    return load<Left, true>(sideways(tile, down, across));
  }
  template <class T>
  static TIGON_INLINE Right right(const T& tile, int down, int across) {
    return load<Right, true>(downward(tile, down, across));
  }
  template <class T>
  static TIGON_INLINE Right right_transposed(const T& tile, int down, int across) {
    return load<Right, false>(sideways(tile, down, across));
  }
  template <class T>
  static TIGON_INLINE void store(const Left& block, T& tile, int down, int across) {
    if constexpr (Simt::kPortable) {
      TIGON_UNROLL
      for (int e = 0; e < 8; e += 2) {
        *reinterpret_cast<uint32_t*>(&tile.values[down * kSide + row(e)][across * kSide + col(e)]) =
            block.pairs[e / 2];
      }
    } else {
      Simt::template store_matrices<false>(block.pairs, downward(tile, down, across));
    }
  }
  template <class T>
  static TIGON_INLINE void store_transposed(const Left& block, T& tile, int down, int across) {
    if constexpr (Simt::kPortable) {
      TIGON_UNROLL
      for (int e = 0; e < 8; ++e) {
        tile.values[down * kSide + col(e)][across * kSide + row(e)] = {
            static_cast<uint16_t>(block.pairs[e / 2] >> e % 2 * 16)};
      }
    } else {
      Simt::template store_matrices<true>(block.pairs, sideways(tile, down, across));
    }
  }

  static TIGON_INLINE void add_product(Sums& sums, const Left& a, const Right& b) {
    Simt::mma(&sums[0], a.pairs, &b.pairs[0]);
    Simt::mma(&sums[4], a.pairs, &b.pairs[2]);
  }

  // A block whose every row is the given block of a vector.
  static TIGON_INLINE Sums by_column(const float (&vector)[kChunkRows], int block) {
    Sums result;
    TIGON_UNROLL
    for (int i = 0; i < 8; i += 2) {
      const auto pair = *reinterpret_cast<const Pack<float, 2>*>(&vector[block * kSide + col(i)]);
      result[i] = pair.values[0];
      result[i + 1] = pair.values[1];
    }
    return result;
  }

  // Over the lanes that share a row of a block, those that share a column, and all.
  static TIGON_INLINE float sum_along_row(float value) { return butterfly<1, 4>(value); }
  static TIGON_INLINE float sum_along_column(float value) { return butterfly<4, kLanes>(value); }
  static TIGON_INLINE float sum(float value) { return butterfly<1, kLanes>(value); }

  // Over the lanes before this one, or with a direction of 1 those after it.
  template <int kDirection = -1>
  static TIGON_INLINE float sum_of_others(float value) {
    float total = neighbour(value, kDirection);
    TIGON_UNROLL
    for (int step = 1; step < kLanes; step *= 2) total += neighbour(total, kDirection * step);
    return total;
  }

 private:
  // Lanes 8m to 8m + 7 name the rows of a block's m-th quarter. Quarters are counted down first, or across.
  template <class T>
  static TIGON_INLINE auto* downward(T& tile, int down, int across) {
    return &tile.values[down * kSide + lane() % 16][across * kSide + lane() / 16 * 8];
  }
  template <class T>
  static TIGON_INLINE auto* sideways(T& tile, int down, int across) {
    return &tile.values[down * kSide + lane() % 8 + lane() / 16 * 8][across * kSide + lane() / 8 % 2 * 8];
  }

  template <class Operand, bool kTransposed>
  static TIGON_INLINE Operand load(const BFloat16* row) {
    Operand operand;
    Simt::template load_matrices<kTransposed>(operand.pairs, row);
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

// Moves tiles between shared and global memory, with threads kFirst to kFirst + kThreads - 1 of the block.
template <class Simt, int kThreads, int kFirst = 0>
struct Movers {
  // Starts to copy `rows` rows from (row, col) on. The tile's other rows become zeros.
  template <int kRows, int kCols>
  static TIGON_INLINE void fetch(Tile<kRows, kCols>& tile, const Matrix& matrix, int64_t row, int col,
                                 int rows) {
    const BFloat16* corner = matrix.at<BFloat16>(row, col);
    each_piece<kRows, kCols>([&](int down, int across) {
      const bool real = down < rows;
      Simt::copy(&tile.values[down][across], corner + (real ? down * matrix.stride : 0) + across, real);
    });
  }

  // Starts to bring what `fetch` would copy into L2.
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
  static TIGON_INLINE void fetch(T& to, const T& from) {
    each_piece<T>([&](int piece) {
      Simt::copy(reinterpret_cast<Piece*>(&to) + piece, reinterpret_cast<const Piece*>(&from) + piece, true);
    });
  }

  template <int kRows, int kCols>
  static TIGON_INLINE void send(const Tile<kRows, kCols>& tile, const Matrix& matrix, int64_t row, int col,
                                int rows) {
    each_piece<kRows, kCols>([&](int down, int across) {
      if (down < rows)
        *matrix_piece(matrix, row + down, col + across) =
            *reinterpret_cast<const Piece*>(&tile.values[down][across]);
    });
  }

  template <class T>
  static TIGON_INLINE void send(const T& from, T& to) {
    each_piece<T>([&](int piece) {
      reinterpret_cast<Piece*>(&to)[piece] = reinterpret_cast<const Piece*>(&from)[piece];
    });
  }

 private:
  static TIGON_INLINE Piece* matrix_piece(const Matrix& matrix, int64_t row, int col) {
    return reinterpret_cast<Piece*>(matrix.at<BFloat16>(row, col));
  }

  template <int kRows, int kCols, class Body>
  static TIGON_INLINE void each_piece(const Body& body) {
    constexpr int kAcross = kCols / kPieceCols;
    constexpr int kDown = kThreads / kAcross;
    static_assert(kThreads % kAcross == 0 && kRows % kDown == 0);
    const unsigned thread = Simt::thread() - kFirst;
    TIGON_UNROLL
    for (int first = 0; first < kRows; first += kDown)
      body(first + thread / kAcross, thread % kAcross * kPieceCols);
  }

  template <class T, class Body>
  static TIGON_INLINE void each_piece(const Body& body) {
    constexpr int kPieces = sizeof(T) / sizeof(Piece);
    static_assert(alignof(T) == sizeof(Piece));
    TIGON_UNROLL
    for (int first = 0; first < kPieces; first += kThreads) {
      const int piece = first + Simt::thread() - kFirst;
      if (piece < kPieces) body(piece);
    }
  }
};

}  // namespace tigon::delta
