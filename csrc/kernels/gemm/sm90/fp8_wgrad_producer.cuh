// The producer of fp8_wgrad.cu. It splits the K dimension of an output tile, which runs through all the
// terms, into chunks, and loads their FP8 tiles.
#pragma once

#include <cutlass/fast_math.h>

#include "kernels/gemm/fp8.h"
#include "kernels/gemm/sm90/epilogues.cuh"
#include "kernels/gemm/sm90/fp8_columnwise.cuh"
#include "kernels/gemm/sm90/tile_scheduler.cuh"

namespace tigon::sm90 {

constexpr int kMaxChunkSteps = kMaxFp8AccumulatedRows / (kFp8TilesPerStep * kFp8TileRows);
static_assert(kMaxChunkSteps % kStageSteps == 0);

using GradientBox = ColumnwiseBox<kTileM, kFp8TilesPerStage>;

// A block's tile of the result, which starts at row m and column n of its group's matrix.
struct Fp8WgradTile {
  int group;
  int m;
  int n;
  int rows;  // how many of this block's rows lie within the result
};

// What the producer tells the consumers about a chunk of K. They add `steps` MMA steps to the accumulators,
// and then multiply the accumulators by `scale`.
struct Fp8WgradChunk {
  Fp8WgradTile tile;
  int steps;
  float scale;
  // If this is set, the next chunk adds to the same accumulators. Otherwise they are stored.
  bool continues;
  // If this is set, the store adds to what an earlier chunk has stored.
  bool accumulate;
};

struct Fp8TileRange {
  int begin;
  int end;
};

// A run of consecutive terms that have the same scale. A group's FP8 tiles in those terms are accumulated
// with no pause between the terms.
struct Fp8TermRun {
  int last_term;
  int fp8_tiles;
};

struct Fp8WgradArguments {
  Results results;
  CUtensorMap gradients[kMaxFp8Terms];
  CUtensorMap inputs[kMaxFp8Terms];
  Fp8WgradTerm terms[kMaxFp8Terms];
  const int32_t* by_size;
  TileSchedule schedule;
  int term_count;
  int groups;
  int gradient_cols;
  int first_col;
  int height;
  // Each tile after this many is scheduled as two work items, in which each block computes 64 rows.
  int unsplit_tiles;
  // Tiles that run at the same time span the result's shorter side, so that the longer operand is read once.
  bool m_is_fastest;
  cutlass::FastDivmod divide_by_shorter_side;
  cutlass::FastDivmod divide_by_group_tiles;

  __device__ __forceinline__ bool find_tile(int index, Fp8WgradTile& tile) const {
    const int split_index = max(0, index - unsplit_tiles);
    int index_in_group = 0;
    const int group_rank = divide_by_group_tiles.divmod(index_in_group, index - (split_index + 1) / 2);
    if (group_rank >= groups) return false;
    int on_shorter = 0;
    const int on_longer = divide_by_shorter_side.divmod(on_shorter, index_in_group);
    const int tile_m = m_is_fastest ? on_shorter : on_longer;
    const int m = (tile_m * kClusterSize + static_cast<int>(blockIdx.x % kClusterSize)) * kTileM +
                  split_index % 2 * kBox;
    tile = {by_size != nullptr ? __ldg(by_size + group_rank) : group_rank, m,
            (m_is_fastest ? on_longer : on_shorter) * kTileN,
            max(0, min(height - m, index < unsplit_tiles ? kTileM : kBox))};
    return true;
  }

  // Returns the range of a group's FP8 tiles in one term. For a term without offsets it reads zeros, because
  // a branch would serialise the terms' loads.
  __device__ __forceinline__ Fp8TileRange fp8_tiles_of(int term, int group) const {
    const Fp8WgradTerm& operands = terms[term];
    const bool is_dense = operands.offsets == nullptr;
    const auto* offsets = is_dense ? reinterpret_cast<const uint32_t*>(zero_fp8_tile)
                                   : reinterpret_cast<const uint32_t*>(operands.offsets) + group;
    const uint32_t dense_end = is_dense ? operands.rows + kFp8TileRows - 1 : 0;
    return {static_cast<int>(__ldg(offsets) / kFp8TileRows),
            static_cast<int>((__ldg(offsets + 1) + dense_end) / kFp8TileRows)};
  }

  __device__ float scale(int term) const { return scale_of(__ldg(terms[term].prescaled_amax), Fp8::e5m2); }

  // Returns a mask with a bit set for the last term of each run.
  __device__ __forceinline__ unsigned find_run_ends() const {
    unsigned run_end_mask = 1U << (term_count - 1);
#pragma unroll 1
    for (int term = 0; term + 1 < term_count; ++term)
      run_end_mask |= unsigned{scale(term) != scale(term + 1)} << term;
    return run_end_mask;
  }

  // Returns the first run, from term `first` on, in which the group has FP8 tiles. If there is no such run,
  // it returns an empty one.
  __device__ __forceinline__ Fp8TermRun next_run(int first, unsigned run_end_mask, int group) const {
    Fp8TermRun run{};
    bool is_complete = first == term_count;
    if (is_complete) return run;
#pragma unroll
    for (int term = 0; term < kMaxFp8Terms; ++term) {
      const Fp8TileRange fp8_tiles = fp8_tiles_of(term, group);
      const bool belongs = term >= first && !is_complete;
      run = {belongs ? term : run.last_term, run.fp8_tiles + (belongs ? fp8_tiles.end - fp8_tiles.begin : 0)};
      is_complete |= run.fp8_tiles > 0 && (run_end_mask >> term & 1U) != 0;
    }
    return run;
  }
};

inline __device__ int steps_for(int fp8_tiles) {
  return static_cast<unsigned>(fp8_tiles + 1) / kFp8TilesPerStep;
}

// A run's last two chunks share the remaining steps evenly, so that the second is long enough to hide the
// stores of the first.
inline __device__ int next_chunk_steps(int steps) {
  const int half = static_cast<unsigned>(steps + 2 * kStageSteps - 1) / (2 * kStageSteps) * kStageSteps;
  return steps <= kMaxChunkSteps ? steps : min(kMaxChunkSteps, half);
}

// A stage that lies within one term is loaded in TMA boxes. Other stages need a bulk copy for each FP8 tile,
// and one thread issues those too slowly, so each step of a stage has its own loader warp. Each block of the
// cluster loads half of the input, and multicasts it to both.
class Fp8StepLoader {
 public:
  __device__ Fp8StepLoader(const Fp8WgradArguments& arguments, Fp8WgradTile tile, int first_term,
                           Fp8TermRun run)
      : arguments_(arguments),
        tile_(tile),
        term_(first_term),
        last_term_(run.last_term),
        remaining_(run.fp8_tiles),
        range_(arguments.fp8_tiles_of(first_term, tile.group)),
        fp8_tile_(range_.begin) {
    advance(first_in_stage());
  }

  __device__ int remaining_fp8_tiles() const { return remaining_; }

  __device__ __forceinline__ void load_fp8_stage(Producer<false>& producer) {
    const int width = arguments_.results.width;
    const int a_col = arguments_.first_col + tile_.m;
    const int start = fp8_tile_ - first_in_stage();
    const int box_term = term_;
    const bool b_is_box = start >= range_.begin && start + kFp8TilesPerStage <= range_.end;
    const bool a_is_box = b_is_box && tile_.rows > kBox;
    const int a_bytes = (a_is_box ? kTileM : tile_.rows) * kFp8TileRows;
    const int b_bytes = (b_is_box ? kTileN : min(width - tile_.n, kTileN)) * kFp8TileRows;
    const int block_rank = blockIdx.x % kClusterSize;
    const void* a[kFp8TilesPerStep];
    const void* b = nullptr;
#pragma unroll
    for (int i = 0; i < kFp8TilesPerStep; ++i) {
      a[i] = source_address(arguments_.terms[term_].gradient, arguments_.gradient_cols, a_col);
      if (i == block_rank) b = source_address(arguments_.terms[term_].input, width, tile_.n);
      advance(i + 1 < kFp8TilesPerStep ? 1 : kFp8TilesPerStage - i);
    }
    const bool has_step = first_in_stage() < remaining_;
    remaining_ -= kFp8TilesPerStage;
    producer.issue_loads(
        has_step ? kFp8TilesPerStep * (a_bytes + b_bytes) : 0,
        [&](Stage& stage, TransactionBarrier& barrier) {
          if (!has_step) return;
          if (!b_is_box)
            bulk_copy_columnwise<true>(stage.b[0] + (first_in_stage() + block_rank) * kTileN * kFp8TileRows,
                                       b, b_bytes, barrier);
          else if (first_in_stage() == kFp8TilesPerStep)
            MulticastColumnwiseBox::load_half(arguments_.inputs[box_term], barrier, stage, tile_.n, start);
          if (a_is_box && first_in_stage() == 0)
            GradientBox::load<false>(arguments_.gradients[box_term], barrier, stage.a[0], a_col, start);
          if (a_is_box || a_bytes == 0) return;
#pragma unroll
          for (int i = 0; i < kFp8TilesPerStep; ++i)
            bulk_copy_columnwise<false>(stage.a[0] + (first_in_stage() + i) * kTileM * kFp8TileRows, a[i],
                                        a_bytes, barrier);
        });
  }

 private:
  // Returns the index, within a stage, of this loader's first FP8 tile.
  static __device__ int first_in_stage() { return threadIdx.x / kWarpSize * kFp8TilesPerStep; }

  __device__ __forceinline__ void advance(int count) {
    fp8_tile_ += count;
#pragma unroll 1
    while (fp8_tile_ >= range_.end && term_ < last_term_) {
      const int overshoot = fp8_tile_ - range_.end;
      range_ = arguments_.fp8_tiles_of(++term_, tile_.group);
      fp8_tile_ = range_.begin + overshoot;
    }
  }

  __device__ const void* source_address(const uint8_t* data, int cols, int col) const {
    const void* address = data + (int64_t{fp8_tile_} * cols + col) * kFp8TileRows;
    return fp8_tile_ < range_.end ? address : zero_fp8_tile;
  }

  const Fp8WgradArguments& arguments_;
  Fp8WgradTile tile_;
  int term_;
  int last_term_;
  int remaining_;
  Fp8TileRange range_;
  int fp8_tile_;
};

// Runs with different scales share their accumulators too, which are rescaled between them, as long as the
// total stays within kMaxChunkSteps.
__device__ __forceinline__ void load_fp8_wgrad_tile(const Fp8WgradArguments& arguments,
                                                    Producer<false>& producer, Fp8WgradTile tile,
                                                    unsigned run_end_mask) {
  constexpr float kSafeRatio = 0x1p40F;
  Fp8TermRun run = arguments.next_run(0, run_end_mask, tile.group);
  if (run.fp8_tiles == 0 && !arguments.results.accumulates) {
    producer.publish_tile_info(Fp8WgradChunk{tile});
    producer.commit_empty_stage();
  }
  bool accumulate = false;
#pragma unroll 1
  for (int first_term = 0, accumulated_steps = 0; run.fp8_tiles > 0;) {
    Fp8StepLoader loader(arguments, tile, first_term, run);
    const float scale = arguments.scale(run.last_term);
    first_term = run.last_term + 1;
    run = arguments.next_run(first_term, run_end_mask, tile.group);
    const float ratio = run.fp8_tiles > 0 ? quotient(scale, arguments.scale(run.last_term)) : INFINITY;
#pragma unroll 1
    while (loader.remaining_fp8_tiles() > 0) {
      const int remaining_steps = steps_for(loader.remaining_fp8_tiles());
      const int steps = next_chunk_steps(remaining_steps);
      const bool continues =
          accumulated_steps + remaining_steps + steps_for(run.fp8_tiles) <= kMaxChunkSteps &&
          ratio < kSafeRatio;
      producer.publish_tile_info(
          Fp8WgradChunk{tile, steps, continues ? ratio : scale, continues, accumulate});
      accumulated_steps = continues ? accumulated_steps + steps : 0;
      accumulate |= !continues;
#pragma unroll 1
      for (int step = 0; step < steps; step += kStageSteps) loader.load_fp8_stage(producer);
    }
  }
}

}  // namespace tigon::sm90
