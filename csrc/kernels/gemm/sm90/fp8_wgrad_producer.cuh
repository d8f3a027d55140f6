// The producer of sm90_fp8_outer_product.cu, which cuts a tile's terms into stretches and sends their slabs.
#pragma once

#include <cutlass/fast_math.h>

#include "kernels/gemm/fp8.h"
#include "kernels/gemm/sm90/epilogues.cuh"
#include "kernels/gemm/sm90/fp8_columnwise.cuh"

namespace tigon::sm90 {

constexpr int kLongestSteps = kLongestFp8Sum / (kStepSlabs * kSlabRows);
static_assert(kLongestSteps % kStageSteps == 0);

using GradientSlabs = SlabBox<kTileM, kStageSlabs>;

struct Place {
  int group;
  int m;
  int n;
  int rows;  // of this block, within the result
};

// The consumers' note: so many steps are added to the sums, which are then scaled.
struct Stretch {
  Place tile;
  int steps;
  float factor;
  bool goes_on;  // The next one adds to these sums. Otherwise they are stored.
  bool adds;     // to what an earlier one has stored
};

struct Slabs {
  int begin;
  int end;
};

// Neighbouring terms that have one scale. A group's slabs in them are summed with no pause between the terms.
struct Run {
  int last_term;
  int slabs;
};

struct OuterArguments {
  Results results;
  CUtensorMap gradients[kMaxFp8Terms];
  CUtensorMap inputs[kMaxFp8Terms];
  Fp8WgradTerm terms[kMaxFp8Terms];
  const int32_t* by_size;
  int32_t* tiles_taken;
  int term_count;
  int groups;
  int gradient_cols;
  int first_col;
  int height;
  int whole_tiles;  // Each later one is dealt out as two, with one strip for each block.
  // Tiles that run together span the shorter side, so that the longer operand is read once.
  bool runs_down;
  cutlass::FastDivmod by_shorter_side;
  cutlass::FastDivmod by_group_tiles;

  __device__ __forceinline__ bool find(int index, Place& tile) const {
    const int halves = max(0, index - whole_tiles);
    int place = 0;
    const int rank = by_group_tiles.divmod(place, index - (halves + 1) / 2);
    if (rank >= groups) return false;
    int on_shorter = 0;
    const int on_longer = by_shorter_side.divmod(on_shorter, place);
    const int pair = runs_down ? on_shorter : on_longer;
    const int m =
        (pair * kPairBlocks + static_cast<int>(blockIdx.x % kPairBlocks)) * kTileM + halves % 2 * kBox;
    tile = {by_size != nullptr ? __ldg(by_size + rank) : rank, m,
            (runs_down ? on_longer : on_shorter) * kTileN,
            max(0, min(height - m, index < whole_tiles ? kTileM : kBox))};
    return true;
  }

  // Without offsets it reads zeros, since a branch would keep the terms' loads apart.
  __device__ __forceinline__ Slabs slabs_of(int term, int group) const {
    const Fp8WgradTerm& own = terms[term];
    const bool is_dense = own.offsets == nullptr;
    const auto* offsets = is_dense ? reinterpret_cast<const uint32_t*>(zero_slab)
                                   : reinterpret_cast<const uint32_t*>(own.offsets) + group;
    const uint32_t more = is_dense ? own.rows + kSlabRows - 1 : 0;
    return {static_cast<int>(__ldg(offsets) / kSlabRows),
            static_cast<int>((__ldg(offsets + 1) + more) / kSlabRows)};
  }

  __device__ float scale(int term) const { return scale_of(__ldg(terms[term].folded_peak), Fp8::e5m2); }

  // A bit for the last term of each run.
  __device__ __forceinline__ unsigned run_ends() const {
    unsigned ends = 1U << (term_count - 1);
#pragma unroll 1
    for (int term = 0; term + 1 < term_count; ++term)
      ends |= unsigned{scale(term) != scale(term + 1)} << term;
    return ends;
  }

  // The first from that term on in which the group has slabs, or else one with none.
  __device__ __forceinline__ Run run_from(int first, unsigned ends, int group) const {
    Run run{};
    bool is_whole = first == term_count;
    if (is_whole) return run;
#pragma unroll
    for (int term = 0; term < kMaxFp8Terms; ++term) {
      const Slabs slabs = slabs_of(term, group);
      const bool belongs = term >= first && !is_whole;
      run = {belongs ? term : run.last_term, run.slabs + (belongs ? slabs.end - slabs.begin : 0)};
      is_whole |= run.slabs > 0 && (ends >> term & 1U) != 0;
    }
    return run;
  }
};

inline __device__ int steps_for(int slabs) { return static_cast<unsigned>(slabs + 1) / kStepSlabs; }

// A run's last two stretches share what is left, so that the second is long enough to hide the first's
// stores.
inline __device__ int next_stretch(int steps) {
  const int half = static_cast<unsigned>(steps + 2 * kStageSteps - 1) / (2 * kStageSteps) * kStageSteps;
  return steps <= kLongestSteps ? steps : min(kLongestSteps, half);
}

// A stage that lies within one term comes in boxes. Others come slab by slab, for which one thread is too
// slow, so each step of a stage has a sender of its own. Of the input, each block of the pair brings half for
// both.
class StepSender {
 public:
  __device__ StepSender(const OuterArguments& arguments, Place tile, int first_term, Run run)
      : arguments_(arguments),
        tile_(tile),
        term_(first_term),
        last_term_(run.last_term),
        left_(run.slabs),
        slabs_(arguments.slabs_of(first_term, tile.group)),
        slab_(slabs_.begin) {
    advance(first());
  }

  __device__ int slabs_left() const { return left_; }

  __device__ __forceinline__ void send_stage(Producer<false>& producer) {
    const int width = arguments_.results.width;
    const int a_col = arguments_.first_col + tile_.m;
    const int start = slab_ - first();
    const int box_term = term_;
    const bool b_is_box = start >= slabs_.begin && start + kStageSlabs <= slabs_.end;
    const bool a_is_box = b_is_box && tile_.rows > kBox;
    const int a_bytes = (a_is_box ? kTileM : tile_.rows) * kSlabRows;
    const int b_bytes = (b_is_box ? kTileN : min(width - tile_.n, kTileN)) * kSlabRows;
    const int own = blockIdx.x % kPairBlocks;
    const void* a[kStepSlabs];
    const void* b = nullptr;
#pragma unroll
    for (int i = 0; i < kStepSlabs; ++i) {
      a[i] = in(arguments_.terms[term_].gradient, arguments_.gradient_cols, a_col);
      if (i == own) b = in(arguments_.terms[term_].input, width, tile_.n);
      advance(i + 1 < kStepSlabs ? 1 : kStageSlabs - i);
    }
    const bool has_step = first() < left_;
    left_ -= kStageSlabs;
    producer.send(
        has_step ? kStepSlabs * (a_bytes + b_bytes) : 0, [&](Stage& stage, TransferBarrier& barrier) {
          if (!has_step) return;
          if (!b_is_box)
            copy_run<true>(stage.b[0] + (first() + own) * kTileN * kSlabRows, b, b_bytes, barrier);
          else if (first() == kStepSlabs)
            SharedSlabs::load_half(arguments_.inputs[box_term], barrier, stage, tile_.n, start);
          if (a_is_box && first() == 0)
            GradientSlabs::load<false>(arguments_.gradients[box_term], barrier, stage.a[0], a_col, start);
          if (a_is_box || a_bytes == 0) return;
#pragma unroll
          for (int i = 0; i < kStepSlabs; ++i)
            copy_run<false>(stage.a[0] + (first() + i) * kTileM * kSlabRows, a[i], a_bytes, barrier);
        });
  }

 private:
  // Of a stage's slabs.
  static __device__ int first() { return threadIdx.x / kWarpSize * kStepSlabs; }

  __device__ __forceinline__ void advance(int count) {
    slab_ += count;
#pragma unroll 1
    while (slab_ >= slabs_.end && term_ < last_term_) {
      const int beyond = slab_ - slabs_.end;
      slabs_ = arguments_.slabs_of(++term_, tile_.group);
      slab_ = slabs_.begin + beyond;
    }
  }

  __device__ const void* in(const uint8_t* slabs, int cols, int col) const {
    const void* own = slabs + (int64_t{slab_} * cols + col) * kSlabRows;
    return slab_ < slabs_.end ? own : zero_slab;
  }

  const OuterArguments& arguments_;
  Place tile_;
  int term_;
  int last_term_;
  int left_;
  Slabs slabs_;
  int slab_;
};

// Runs of different scales share their sums too, as far as those stay short enough.
__device__ __forceinline__ void send_tile(const OuterArguments& arguments, Producer<false>& producer,
                                          Place tile, unsigned ends) {
  constexpr float kSafeRatio = 0x1p40F;
  Run run = arguments.run_from(0, ends, tile.group);
  if (run.slabs == 0 && !arguments.results.accumulates) {
    producer.announce(Stretch{tile});
    producer.send_nothing();
  }
  bool adds = false;
#pragma unroll 1
  for (int first_term = 0, summed = 0; run.slabs > 0;) {
    StepSender sender(arguments, tile, first_term, run);
    const float scale = arguments.scale(run.last_term);
    first_term = run.last_term + 1;
    run = arguments.run_from(first_term, ends, tile.group);
    const float ratio = run.slabs > 0 ? quotient(scale, arguments.scale(run.last_term)) : INFINITY;
#pragma unroll 1
    while (sender.slabs_left() > 0) {
      const int left = steps_for(sender.slabs_left());
      const int steps = next_stretch(left);
      const bool goes_on = summed + left + steps_for(run.slabs) <= kLongestSteps && ratio < kSafeRatio;
      producer.announce(Stretch{tile, steps, goes_on ? ratio : scale, goes_on, adds});
      summed = goes_on ? summed + steps : 0;
      adds |= !goes_on;
#pragma unroll 1
      for (int step = 0; step < steps; step += kStageSteps) sender.send_stage(producer);
    }
  }
}

}  // namespace tigon::sm90
