// Cuts a dense GEMM's output into tiles, and puts them in order.
//
// Tiles of one size would leave many SMs idle in the last wave. So the output's first columns are cut into
// tiles of the full width, and the rest into narrower ones that run last. Widths are counted in boxes of B.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"

namespace tigon::sm90 {

constexpr int kWideBoxes = kTileN / kBox;

struct alignas(16) DenseTile {
  int m;
  int first_box;
  int boxes;
};

struct DenseTiling {
  // Tiles are rasterized down a band of this many tiles in M and then along N, to reuse both operands in L2.
  // The last band takes the remainder too, because a thin band would reuse little.
  static constexpr int kBandTiles = 16;

  int tiles_m;
  int boxes;
  int wide_columns;
  int narrow_boxes;

  // A work item is two consecutive tiles, one for each block of a cluster.
  TIGON_INLINE int items_in(int columns) const { return (tiles_m * columns + 1) / kClusterSize; }
  TIGON_INLINE int narrow_columns() const {
    return (larger(0, boxes - wide_columns * kWideBoxes) + narrow_boxes - 1) / narrow_boxes;
  }
  TIGON_INLINE int items() const { return items_in(wide_columns) + items_in(narrow_columns()); }

  // Returns one block's tile. If the tiles of a width are odd in number, the last is paired with no rows.
  __device__ __forceinline__ DenseTile tile(int item, int block) const {
    const bool is_wide = item < items_in(wide_columns);
    const int columns = is_wide ? wide_columns : narrow_columns();
    const int width = is_wide ? kWideBoxes : narrow_boxes;
    const int wanted = (is_wide ? item : item - items_in(wide_columns)) * kClusterSize + block;
    const int index = min(wanted, tiles_m * columns - 1);
    const int last_band = max(0, (tiles_m - kBandTiles / 2) / kBandTiles);
    const int band = min(index / (kBandTiles * columns), last_band);
    const int height = band < last_band ? kBandTiles : tiles_m - band * kBandTiles;
    const int in_band = index - band * kBandTiles * columns;
    const int first_box = (is_wide ? 0 : wide_columns * kWideBoxes) + in_band / height * width;
    const int row = wanted > index ? tiles_m : band * kBandTiles + in_band % height;
    return {row * kTileM, first_box, min(width, boxes - first_box)};
  }

  // Estimates the GEMM's time, in which a full wave of wide tiles takes kWideBoxes. The card's power limit
  // gives back part of what idle SMs lose, as a faster clock.
  float time(int clusters) const {
    constexpr float kGivenBack = 0.45F;
    const float narrow_time = narrow_boxes == 3 ? 3.15F : 2.6F;
    const auto time_of = [&](int64_t wide, int64_t all) {
      return wide * kWideBoxes + (all - wide) * narrow_time;
    };
    const float longest = time_of(ceil_div(items_in(wide_columns), clusters), ceil_div(items(), clusters));
    const float mean = time_of(items_in(wide_columns), items()) / clusters;
    return longest + kGivenBack * (mean - longest);
  }

  // Returns the fastest tiling whose widths are multiples of `granularity`.
  static DenseTiling fastest(int tiles_m, int boxes, int granularity, int clusters) {
    DenseTiling best{tiles_m, boxes, static_cast<int>(ceil_div(boxes, kWideBoxes)), kWideBoxes};
    const int waves = static_cast<int>(ceil_div(best.items(), clusters));
    for (int wide_waves = waves - 1; wide_waves >= larger(0, waves - 4); --wide_waves) {
      for (int narrow = kWideBoxes - granularity; narrow >= 2; narrow -= granularity) {
        const DenseTiling tiling{tiles_m, boxes, wide_waves * clusters * kClusterSize / tiles_m, narrow};
        if (tiling.time(clusters) < best.time(clusters)) best = tiling;
      }
    }
    return best;
  }
};

// The stages of a tile. LoRA's come last, and those of a low rank have few K steps.
template <bool kBKMajor>
struct DenseMma {
  int boxes;
  int weight_stages;
  int lora_steps;
};

template <bool kBKMajor>
__device__ __forceinline__ void issue_stage(const DenseMma<kBKMajor>& mma, const Stage& stage, int index,
                                            int strip, bool accumulate, float (&acc)[kAccumulators]) {
  constexpr Bf16Mma<true, kBKMajor> kWide{};
  const int steps = index < mma.weight_stages ? kStageSteps : mma.lora_steps;
  if (steps == kStageSteps && mma.boxes == 4) {
    issue_steps(kWide, stage, strip, accumulate, acc);
  } else if (steps == 1) {
    issue_steps<1>(kWide, stage, strip, accumulate, acc);
  } else if (steps == 2) {
    issue_steps<2>(kWide, stage, strip, accumulate, acc);
  } else if (mma.boxes <= 2) {
    issue_steps(Bf16Mma<true, kBKMajor, 2>{}, stage, strip, accumulate, acc);
  } else {
    issue_steps(Bf16Mma<true, kBKMajor, 3>{}, stage, strip, accumulate, acc);
  }
}

}  // namespace tigon::sm90
