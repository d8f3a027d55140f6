// Both grouped products in one form, and the order in which persistent blocks take its tiles.
#pragma once

#include "core/launch.cuh"
#include "kernels/matmul/matmul.h"

namespace tigon {

enum class Form {
  a_bt,  // groups divide M; both operands are stored with K last
  a_b,   // groups divide M; b is stored with N last
  at_b,  // groups divide K; a is stored with M last and b with N last
};

struct Problem {
  Form form;
  Matrix a;
  Matrix b;
  Matrix out;
  Matrix seed;
  const int32_t* offsets;
  const float* scale;
  int groups;
  int m;  // Of m and k, the one that the groups divide is their total.
  int n;
  int k;
  bool accumulate;
};

void run_sm90(const GroupedProduct& op, const Gpu& gpu);
void run_sm90(const SummedOuterProducts& op, const Gpu& gpu);
void run_portable(const Problem& problem, const Gpu& gpu);
void run_plain(const Problem& problem, const Gpu& gpu);
int64_t sm90_tiles(const GroupedOuterProduct& op);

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

  // Moves to this block's next tile, if there is one.
  __device__ __forceinline__ bool next(Tile& tile) {
    index_ += gridDim.x;
    if (problem_.form == Form::at_b) {
      const int per_group = across_ * ((problem_.m + kTileM - 1) / kTileM);
      const int group = index_ / per_group;
      if (group >= problem_.groups) return false;
      const int place = index_ % per_group;
      tile = {group,         place / across_ * kTileM, problem_.m, place % across_ * kTileN,
              offset(group), offset(group + 1)};
      return true;
    }
    for (; group_ < problem_.groups; ++group_) {
      const int begin = offset(group_);
      const int end = offset(group_ + 1);
      const int count = (end - begin + kTileM - 1) / kTileM * across_;
      if (index_ < count) {
        tile = {group_, begin + index_ / across_ * kTileM, end, index_ % across_ * kTileN, 0, problem_.k};
        return true;
      }
      index_ -= count;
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

// Scales, seeds, accumulates and stores one pack of sums.
template <class A, class Sums>
__device__ void finish(const Problem& problem, int64_t row, int col, Sums sums) {
  const float scale = problem.scale != nullptr ? *problem.scale : 1.0F;
  const Sums seed = problem.seed.present() ? A::load(problem.seed, row, col) : Sums{};
  const Sums before = problem.accumulate ? A::load(problem.out, row, col) : Sums{};
#pragma unroll
  for (int i = 0; i < A::width; ++i) sums[i] = before[i] + scale * (seed[i] + sums[i]);
  A::store(problem.out, row, col, sums);
}

}  // namespace tigon
