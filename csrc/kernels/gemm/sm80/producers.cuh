// Producers decide what the sm80 pipeline copies next. A producer runs a few stages ahead of the MMAs, and
// continues straight from one tile into the next, so that an epilogue overlaps the next tile's first loads.
//
// A producer splits a tile into segments, which are sequences of stages for which the loaders are set up
// once. `prefetch_indices` reads the gather indices of the next segment. `open` moves to that segment and
// returns its number of stages. It calls on_tile_copied(tile) once a tile's last segment has been copied.
// leaving(tile) when a tile's last has been copied.
#pragma once

#include "kernels/gemm/problem.cuh"
#include "kernels/gemm/sm80/operands.cuh"

namespace tigon::sm80 {

constexpr int kTileM = 128;
constexpr int kTileN = 256;

// An empty group still takes one stage, of zeros.
inline __device__ int stages_for(int k_extent) { return larger(1, (k_extent + kTileK - 1) / kTileK); }

// A block's next `count` tiles, followed by an empty tile as a sentinel.
struct TileList {
  const Tile* tiles;
  int count;

  __device__ const Tile& operator[](int index) const { return tiles[smaller(index, count)]; }
};

// The producer for groups that split M. A's rows are gathered, and a LoRA term is a second segment.
//
// If kGated, b is [gate | up], and each warp's columns are 32 of the gate and then the same 32 of up.
template <bool kTransposed, bool kGated = false>
class ForwardProducer {
 public:
  static constexpr bool kAKMajor = true;
  static constexpr bool kBKMajor = kTransposed;
  static constexpr int kUnroll = 2;  // the main loop's unroll factor
  using LoaderA = KMajorLoader<kTileM>;
  using LoaderB = std::conditional_t<kTransposed, KMajorLoader<kTileN>, MnMajorLoader<kTileN>>;
  LoaderA a;
  LoaderB b;

  static __device__ int stages_of(const Problem& problem, const Tile& /*tile*/) {
    const Matrix& activations = problem.lora.activations;
    return stages_for(problem.k) +
           (activations.present() ? stages_for(static_cast<int>(activations.cols)) : 0);
  }

  static __device__ bool has_half_stage(const Tile& /*tile*/) { return false; }

  __device__ explicit ForwardProducer(const TileList& /*tiles*/) {}

  __device__ __forceinline__ void prefetch_indices(const Problem& problem, const TileList& tiles) {
    const Tile& tile = tiles[lora_is_next_ ? index_ : index_ + 1];
    const int32_t* index = lora_is_next_ ? nullptr : problem.a_rows;
    prefetched_ = a.rows_from([&](int row) { return source_row(index, tile.m + row, tile.m_end); });
  }

  template <class OnTileCopied>
  __device__ __forceinline__ int open(const Problem& problem, const TileList& tiles,
                                      const OnTileCopied& on_tile_copied) {
    if (lora_is_next_) {
      lora_is_next_ = false;
      return open(problem.lora.activations, problem.lora.factor, tiles[index_], problem.n);
    }
    if (index_ >= 0) on_tile_copied(tiles[index_]);
    lora_is_next_ = problem.lora.activations.present();
    return open(problem.a, problem.b, tiles[++index_], problem.n);
  }

 private:
  __device__ __forceinline__ int open(const Matrix& left, const Matrix& right, const Tile& tile, int n) {
    const int k = static_cast<int>(left.cols);
    a.open(left, prefetched_);
    if constexpr (kTransposed) {
      b.open(right, b.rows_from([&](unsigned tile_col) {
        constexpr unsigned kHalf = kWarpTile / 2;
        const unsigned col = tile.n + tile_col;
        const int row = kGated ? col / kWarpTile * kHalf + col % kHalf + col / kHalf % 2 * (n / 2) : col;
        return col < n ? tile.group * n + row : kNoRow;
      }));
    } else {
      b.open(right, tile.n, tile.group * k, (tile.group + 1) * k);
    }
    return stages_for(k);
  }

  LoaderA::Rows prefetched_;
  int index_ = -1;
  bool lora_is_next_ = false;
};

// The producer for groups that split K. One operand may be gathered, and a segment is as many rows as the
// loader holds indices for.
template <bool kGathersA>
class WgradProducer {
  using GatherLoader = MnMajorGatherLoader<kGathersA ? kTileM : kTileN>;

 public:
  static constexpr bool kAKMajor = false;
  static constexpr bool kBKMajor = false;
  static constexpr int kUnroll = 1;  // The main loops of wgrad GEMMs are too short to gain from unrolling.
  using LoaderA = std::conditional_t<kGathersA, GatherLoader, MnMajorLoader<kTileM>>;
  using LoaderB = std::conditional_t<kGathersA, MnMajorLoader<kTileN>, GatherLoader>;
  LoaderA a;
  LoaderB b;

  static __device__ int stages_of(const Problem& /*problem*/, const Tile& tile) {
    return stages_for(tile.k_end - tile.k);
  }

  // Returns whether the second half of the tile's last stage holds only zeros.
  static __device__ bool has_half_stage(const Tile& tile) { return (tile.k_end - tile.k) % kTileK == kAtom; }

  __device__ explicit WgradProducer(const TileList& tiles) : k_(tiles[0].k) {}

  __device__ __forceinline__ void prefetch_indices(const Problem& problem, const TileList& tiles) {
    if constexpr (kGathersA) {
      a.prefetch_indices(problem.a_rows, k_, tiles[index_].k_end);
    } else {
      b.prefetch_indices(problem.b_rows, k_, tiles[index_].k_end);
    }
  }

  template <class OnTileCopied>
  __device__ __forceinline__ int open(const Problem& problem, const TileList& tiles,
                                      const OnTileCopied& on_tile_copied) {
    const Tile tile = tiles[index_];
    if (k_ == tile.k && index_ > 0) on_tile_copied(tiles[index_ - 1]);
    if constexpr (kGathersA) {
      a.open(problem.a, tile.m);
      b.open(problem.b, tile.n, k_, tile.k_end);
    } else {
      a.open(problem.a, tile.m, k_, tile.k_end);
      b.open(problem.b, tile.n);
    }
    const int k_extent = smaller(tile.k_end - k_, int{GatherLoader::kSegmentK});
    k_ += k_extent;
    if (k_ == tile.k_end) k_ = tiles[++index_].k;
    return stages_for(k_extent);
  }

 private:
  // The next segment starts in tile `index_`, at row `k_`.
  int index_ = 0;
  int k_;
};

}  // namespace tigon::sm80
