// One description of both the grouped GEMM and the wgrad GEMM, and the static tile scheduler for it.
#pragma once

#include "core/launch.cuh"
#include "kernels/gemm/gemm.h"

namespace tigon {

enum class GemmLayout {
  a_bt,  // Groups split M. Both operands are K-major.
  a_b,   // Groups split M. a is K-major and b is N-major.
  at_b,  // Groups split K. a is M-major and b is N-major.
};

struct Problem {
  GemmLayout layout;
  Matrix a;
  const int32_t* a_rows;
  Matrix b;
  const int32_t* b_rows;
  LowRank lora;
  Matrix out;
  const int32_t* offsets;
  const int32_t* by_size;
  int groups;
  int m;  // Whichever of m and k the groups split is the total over all groups.
  int n;
  int k;
  bool accumulate;
};

Problem problem_of(const GroupedGemm& op);

void run_sm90(const GroupedGemm& op, const Gpu& gpu);
void run_sm90(const SummedWgrad& op, const Gpu& gpu);
void run_sm90(const GroupedSwiglu& op, const Gpu& gpu);
void run_sm90(const GroupedSwigluGradient& op, const Gpu& gpu);
void run_sm80(const Problem& problem, const Gpu& gpu);
void run_sm80(const GroupedSwiglu& op, const Gpu& gpu);
void run_sm80(const GroupedSwigluGradient& op, const Gpu& gpu);
void run_simt(const Problem& problem, const Gpu& gpu);
int64_t sm90_tiles(const GroupedWgrad& op);

struct Tile {
  int group;
  int m;
  int m_end;
  int n;
  int k;
  int k_end;
};

// Assigns tiles to persistent blocks round-robin, so that concurrent tiles share a group's operands in L2.
template <int kTileM, int kTileN>
class StaticTileScheduler {
 public:
  __device__ explicit StaticTileScheduler(const Problem& problem)
      : problem_(problem), tiles_n_((problem.n + kTileN - 1) / kTileN) {}

  // Advances by `count` of this block's tiles. Returns false if it has fewer left.
  __device__ __forceinline__ bool next(Tile& tile, int count = 1) {
    index_ += count * gridDim.x;
    if (problem_.layout == GemmLayout::at_b) {
      const int per_group = tiles_n_ * ((problem_.m + kTileM - 1) / kTileM);
      const int rank = index_ / per_group;
      if (rank >= problem_.groups) return false;
      // A tile's time is proportional to its group's size, so scheduling by size balances the blocks.
      const int group = problem_.by_size != nullptr ? __ldg(problem_.by_size + rank) : rank;
      const int in_group = index_ % per_group;
      tile = {group,         in_group / tiles_n_ * kTileM,
              problem_.m,    in_group % tiles_n_ * kTileN,
              offset(group), offset(group + 1)};
      // An empty group has nothing to accumulate, so its tiles are then given no rows.
      if (tile.k == tile.k_end && problem_.accumulate) tile.m_end = tile.m;
      return true;
    }
    for (; group_ < problem_.groups; ++group_) {
      const int begin = offset(group_);
      const int end = offset(group_ + 1);
      const int tiles = (end - begin + kTileM - 1) / kTileM * tiles_n_;
      if (index_ < tiles) {
        tile = {group_, begin + index_ / tiles_n_ * kTileM, end, index_ % tiles_n_ * kTileN, 0, problem_.k};
        return true;
      }
      index_ -= tiles;
    }
    return false;
  }

 private:
  __device__ int offset(int group) const {
    return problem_.offsets != nullptr ? __ldg(problem_.offsets + group) : group * problem_.k;
  }

  const Problem& problem_;
  int tiles_n_;
  int group_ = 0;
  int index_ = static_cast<int>(blockIdx.x) - static_cast<int>(gridDim.x);
};

// These two functions return the row at which a group's matrix starts within b, and within out.
inline __device__ int64_t first_b_row(const Problem& problem, const Tile& tile) {
  if (problem.layout == GemmLayout::at_b) return 0;
  return int64_t{tile.group} * (problem.layout == GemmLayout::a_bt ? problem.n : problem.k);
}

inline __device__ int64_t first_out_row(const Problem& problem, const Tile& tile) {
  return problem.layout == GemmLayout::at_b ? int64_t{tile.group} * problem.m : 0;
}

}  // namespace tigon
