// What the sm80 pipeline copies next. A producer runs a few stages ahead of the MMAs, and straight on from
// one tile into the next, so an epilogue overlaps the next tile's first loads.
//
// It takes a tile in segments, each a run of stages for which the loaders are set up once. `look_ahead` reads
// the index for the next segment. `open` moves to that segment and returns its number of stages. It calls
// leaving(tile) when a tile's last has been copied.
#pragma once

#include "kernels/gemm/problem.cuh"
#include "kernels/gemm/sm80/operands.cuh"

namespace tigon::sm80 {

constexpr int kTileM = 128;
constexpr int kTileN = 256;

// An empty group still takes one stage, of zeros.
inline __device__ int stages_for(int depth) { return larger(1, (depth + kTileK - 1) / kTileK); }

// A block's next `count` tiles, and then one that is empty.
struct TileList {
  const Tile* tiles;
  int count;

  __device__ const Tile& operator[](int index) const { return tiles[smaller(index, count)]; }
};

// For groups that divide M. A's rows are gathered, and a low-rank term is a second segment.
//
// If kGated, b is [gate | up], and each warp's columns are 32 of the gate and then the same 32 of up.
template <bool kTransposed, bool kGated = false>
class ForwardProducer {
 public:
  static constexpr bool kAKLast = true;
  static constexpr bool kBKLast = kTransposed;
  static constexpr int kUnroll = 2;  // of the main loop
  using LoaderA = KLastLoader<kTileM>;
  using LoaderB = std::conditional_t<kTransposed, KLastLoader<kTileN>, KFirstLoader<kTileN>>;
  LoaderA a;
  LoaderB b;

  static __device__ int stages_of(const Problem& problem, const Tile& /*tile*/) {
    const Matrix& thin = problem.lora.thin;
    return stages_for(problem.k) + (thin.present() ? stages_for(static_cast<int>(thin.cols)) : 0);
  }

  static __device__ bool ends_early(const Tile& /*tile*/) { return false; }

  __device__ explicit ForwardProducer(const TileList& /*tiles*/) {}

  __device__ __forceinline__ void look_ahead(const Problem& problem, const TileList& tiles) {
    const Tile& tile = tiles[extra_is_next_ ? index_ : index_ + 1];
    const int32_t* index = extra_is_next_ ? nullptr : problem.a_rows;
    ahead_ = a.rows_from([&](int row) { return source_row(index, tile.m + row, tile.m_end); });
  }

  template <class Leaving>
  __device__ __forceinline__ int open(const Problem& problem, const TileList& tiles, const Leaving& leaving) {
    if (extra_is_next_) {
      extra_is_next_ = false;
      return open(problem.lora.thin, problem.lora.factor, tiles[index_], problem.n);
    }
    if (index_ >= 0) leaving(tiles[index_]);
    extra_is_next_ = problem.lora.thin.present();
    return open(problem.a, problem.b, tiles[++index_], problem.n);
  }

 private:
  __device__ __forceinline__ int open(const Matrix& left, const Matrix& right, const Tile& tile, int n) {
    const int k = static_cast<int>(left.cols);
    a.open(left, ahead_);
    if constexpr (kTransposed) {
      b.open(right, b.rows_from([&](unsigned place) {
        constexpr unsigned kHalf = kWarpTile / 2;
        const unsigned col = tile.n + place;
        const int row = kGated ? col / kWarpTile * kHalf + col % kHalf + col / kHalf % 2 * (n / 2) : col;
        return col < n ? tile.group * n + row : kNoRow;
      }));
    } else {
      b.open(right, tile.n, tile.group * k, (tile.group + 1) * k);
    }
    return stages_for(k);
  }

  LoaderA::Rows ahead_;
  int index_ = -1;
  bool extra_is_next_ = false;
};

// For groups that divide K. One operand may have an index, and a segment is as much of it as the loader
// holds.
template <bool kGathersA>
class WgradProducer {
  using Gatherer = KFirstGatherLoader<kGathersA ? kTileM : kTileN>;

 public:
  static constexpr bool kAKLast = false;
  static constexpr bool kBKLast = false;
  static constexpr int kUnroll = 1;  // Its loops are too short to gain from more.
  using LoaderA = std::conditional_t<kGathersA, Gatherer, KFirstLoader<kTileM>>;
  using LoaderB = std::conditional_t<kGathersA, KFirstLoader<kTileN>, Gatherer>;
  LoaderA a;
  LoaderB b;

  static __device__ int stages_of(const Problem& /*problem*/, const Tile& tile) {
    return stages_for(tile.k_end - tile.k);
  }

  // Whether the second half of the last stage holds only zeros.
  static __device__ bool ends_early(const Tile& tile) { return (tile.k_end - tile.k) % kTileK == kAtom; }

  __device__ explicit WgradProducer(const TileList& tiles) : k_(tiles[0].k) {}

  __device__ __forceinline__ void look_ahead(const Problem& problem, const TileList& tiles) {
    if constexpr (kGathersA) {
      a.look_ahead(problem.a_rows, k_, tiles[index_].k_end);
    } else {
      b.look_ahead(problem.b_rows, k_, tiles[index_].k_end);
    }
  }

  template <class Leaving>
  __device__ __forceinline__ int open(const Problem& problem, const TileList& tiles, const Leaving& leaving) {
    const Tile tile = tiles[index_];
    if (k_ == tile.k && index_ > 0) leaving(tiles[index_ - 1]);
    if constexpr (kGathersA) {
      a.open(problem.a, tile.m);
      b.open(problem.b, tile.n, k_, tile.k_end);
    } else {
      a.open(problem.a, tile.m, k_, tile.k_end);
      b.open(problem.b, tile.n);
    }
    const int depth = smaller(tile.k_end - k_, int{Gatherer::kDepth});
    k_ += depth;
    if (k_ == tile.k_end) k_ = tiles[++index_].k;
    return stages_for(depth);
  }

 private:
  // Where the next segment starts.
  int index_ = 0;
  int k_;
};

}  // namespace tigon::sm80
