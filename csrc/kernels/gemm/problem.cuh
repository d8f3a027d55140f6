// Both grouped products in one form, and the order in which persistent blocks take its tiles.
#pragma once

#include "core/launch.cuh"
#include "kernels/gemm/gemm.h"

namespace tigon {

enum class Form {
  a_bt,  // groups divide M; both operands are stored with K last
  a_b,   // groups divide M; b is stored with N last
  at_b,  // groups divide K; a is stored with M last and b with N last
};

struct Problem {
  Form form;
  Matrix a;
  const int32_t* a_rows;
  Matrix b;
  const int32_t* b_rows;
  LowRank lora;
  Matrix out;
  const int32_t* offsets;
  const int32_t* by_size;
  int groups;
  int m;  // Of m and k, the one that the groups divide is their total.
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
void run_plain(const Problem& problem, const Gpu& gpu);
int64_t sm90_tiles(const GroupedWgrad& op);

struct Tile {
  int group;
  int m;
  int m_end;
  int n;
  int k;
  int k_end;
};

// Tiles that run together share a group's operands in L2.
template <int kTileM, int kTileN>
class TileWalk {
 public:
  __device__ explicit TileWalk(const Problem& problem)
      : problem_(problem), across_((problem.n + kTileN - 1) / kTileN) {}

  // Moves on by `count` of this block's tiles, if it has that many left.
  __device__ __forceinline__ bool next(Tile& tile, int count = 1) {
    index_ += count * gridDim.x;
    if (problem_.form == Form::at_b) {
      const int per_group = across_ * ((problem_.m + kTileM - 1) / kTileM);
      const int rank = index_ / per_group;
      if (rank >= problem_.groups) return false;
      // A tile takes as long as its group is large, so dealing them out by size balances the blocks.
      const int group = problem_.by_size != nullptr ? __ldg(problem_.by_size + rank) : rank;
      const int place = index_ % per_group;
      tile = {group,         place / across_ * kTileM, problem_.m, place % across_ * kTileN,
              offset(group), offset(group + 1)};
      // An empty group adds nothing, so its tiles then have no rows.
      if (tile.k == tile.k_end && problem_.accumulate) tile.m_end = tile.m;
      return true;
    }
    for (; group_ < problem_.groups; ++group_) {
      const int begin = offset(group_);
      const int end = offset(group_ + 1);
      const int tiles = (end - begin + kTileM - 1) / kTileM * across_;
      if (index_ < tiles) {
        tile = {group_, begin + index_ / across_ * kTileM, end, index_ % across_ * kTileN, 0, problem_.k};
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
  int across_;
  int group_ = 0;
  int index_ = static_cast<int>(blockIdx.x) - static_cast<int>(gridDim.x);
};

// Where a group's matrices start within b and out.
inline __device__ int64_t first_b_row(const Problem& problem, const Tile& tile) {
  if (problem.form == Form::at_b) return 0;
  return int64_t{tile.group} * (problem.form == Form::a_bt ? problem.n : problem.k);
}

inline __device__ int64_t first_out_row(const Problem& problem, const Tile& tile) {
  return problem.form == Form::at_b ? int64_t{tile.group} * problem.m : 0;
}

}  // namespace tigon
