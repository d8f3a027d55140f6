// The producer and consumer loops of Hopper's grouped GEMMs.
//
// A cluster takes 256 rows of one group, and multicasts its weights. The 64-row strips of the four consumer
// warpgroups alternate between the two blocks, and a warpgroup skips a strip that is past the group's end. So
// a group's last 128 rows or fewer take half a tile's time.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/sm90/epilogues.cuh"
#include "kernels/gemm/sm90/gather.cuh"

namespace tigon::sm90 {

constexpr int kClusterRows = kClusterSize * kTileM;
constexpr int kStripSpacing = kClusterSize * kBox;

struct GroupOperands {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap lora_activations;
  CUtensorMap lora_factor;
  Matrix source;
  const int32_t* rows;
  const int32_t* offsets;
  int groups;
  int stages;
  int lora_stages;
  int tiles_n;
  int height;  // the GEMM's M
  int width;   // the GEMM's N, or half of it if tiles interleave gate and up

  static GroupOperands of(const GroupedGemm& op, int64_t width, int64_t tile_width = kTileN) {
    const bool has_lora = op.lora.activations.present();
    return {.a = tensor_map(op.a, 1, kBox),
            .b = tensor_map(op.b, op.groups.count, kBox),
            .lora_activations = has_lora ? tensor_map(op.lora.activations, 1, kBox) : CUtensorMap{},
            .lora_factor = has_lora ? tensor_map(op.lora.factor, op.groups.count, kBox) : CUtensorMap{},
            .source = op.a,
            .rows = op.a_rows,
            .offsets = op.groups.offsets,
            .groups = static_cast<int>(op.groups.count),
            .stages = static_cast<int>(ceil_div(op.a.cols, kBox)),
            .lora_stages = static_cast<int>(ceil_div(op.lora.activations.cols, kBox)),
            .tiles_n = static_cast<int>(ceil_div(width, tile_width)),
            .height = static_cast<int>(op.out.present() ? op.out.rows : op.a.rows),
            .width = static_cast<int>(width)};
  }
};

struct alignas(16) GroupTile {
  int group;
  int row;  // the first row of this block's first strip
  int end;
  int n_index;
};

// Whole tiles and half tiles are scheduled round-robin separately. So every cluster gets equally many of
// each, and all clusters advance through the groups together, sharing their operands in L2.
//
// If kSupportsDense, the offsets may be null for a dense GEMM, whose whole tiles are rasterized down a band
// in M and then along N.
template <bool kSupportsDense = false>
class GroupedTileScheduler {
  static constexpr int kBand = 8;

 public:
  __device__ explicit GroupedTileScheduler(const GroupOperands& operands) : operands_(operands) {}

  __device__ __forceinline__ bool next(GroupTile& tile) {
    const int tiles_n = operands_.tiles_n;
    const int clusters = gridDim.x / kClusterSize;
    for (; group_ < operands_.groups; ++group_) {
      const bool is_dense = kSupportsDense && operands_.offsets == nullptr;
      const int begin = is_dense ? 0 : __ldg(operands_.offsets + group_);
      const int end = is_dense ? operands_.height : __ldg(operands_.offsets + group_ + 1);
      const int first = begin + blockIdx.x % kClusterSize * kBox;
      const int whole_tiles = (end - begin + kClusterRows / 2 - 1) / kClusterRows;
      const int half_tiles = end - begin > whole_tiles * kClusterRows ? 1 : 0;
      if (whole_ < whole_tiles * tiles_n) {
        tile = {group_, first + whole_ / tiles_n * kClusterRows, end, whole_ % tiles_n};
        if (is_dense) {
          const int band_start = whole_ / (kBand * tiles_n) * kBand;
          const int height = min(kBand, whole_tiles - band_start);
          const int in_band = whole_ - band_start * tiles_n;
          tile = {group_, first + (band_start + in_band % height) * kClusterRows, end, in_band / height};
        }
        whole_ += clusters;
        return true;
      }
      if (half_ < half_tiles * tiles_n) {
        tile = {group_, first + whole_tiles * kClusterRows, end, half_};
        half_ += clusters;
        return true;
      }
      whole_ -= whole_tiles * tiles_n;
      half_ -= half_tiles * tiles_n;
    }
    return false;
  }

 private:
  const GroupOperands& operands_;
  int group_ = 0;
  int whole_ = blockIdx.x / kClusterSize;
  int half_ = (gridDim.x - 1 - blockIdx.x) / kClusterSize;
};

template <bool kTransposed, bool kGathers, bool kInterleaved = false>
struct GroupPipeline {
  static constexpr int kTileWidth = kInterleaved ? kTileN / 2 : kTileN;

  const GroupOperands& operands;

  template <class Epilogue>
  __device__ __forceinline__ void run(Epilogue epilogue) const {
    run_pipeline<kGathers>(
        [&](Producer<kGathers> producer) {
          GroupedTileScheduler<> scheduler(operands);
          for (GroupTile tile; scheduler.next(tile);) issue_loads(producer, tile);
          producer.publish_end();
        },
        [&](Consumer consumer) TIGON_INLINE_LAMBDA { consume(consumer, epilogue); });
  }

  // Loads a tile's boxes of the B operand, which is the weights or a LoRA factor.
  struct OperandB {
    const CUtensorMap& map;
    int group;
    int first;
    int width;
    int count;

    __device__ uint32_t bytes() const { return count * kBoxBytes; }
    __device__ __forceinline__ void load(Stage& stage, TransactionBarrier& barrier, int k) const {
#pragma unroll 1
      for (int box = blockIdx.x % kClusterSize; box < count; box += kClusterSize) {
        const int n = first + (kInterleaved ? box / 2 * kBox + box % 2 * width : box * kBox);
        load_box(map, barrier, stage.b[box], kTransposed ? k : n, kTransposed ? n : k, group, true);
      }
    }
  };

  __device__ __forceinline__ OperandB operand_b(const CUtensorMap& map, const GroupTile& tile) const {
    const int first = tile.n_index * kTileWidth;
    return {map, tile.group, first, operands.width,
            boxes_within(operands.width - first, kTileWidth) * (kTileN / kTileWidth)};
  }

  __device__ __forceinline__ void issue_loads(Producer<kGathers>& producer, const GroupTile& tile) const {
    issue_loads(producer, tile, operand_b(operands.b, tile));
  }

  template <class Weights>
  __device__ __forceinline__ void issue_loads(Producer<kGathers>& producer, const GroupTile& tile,
                                              const Weights& weights) const {
    producer.publish_tile_info(tile);
    const int strips = (tile.row < tile.end) + (tile.row + kStripSpacing < tile.end);
    const auto load_stages = [&](const CUtensorMap& a, const auto& b, int stages) {
#pragma unroll 1
      for (int k = 0; k < stages * kBox; k += kBox) {
        producer.issue_loads(b.bytes() + strips * kBoxBytes, [&](Stage& stage, TransactionBarrier& barrier) {
          if (strips > 0) load_box(a, barrier, stage.a[0], k, tile.row, 0);
          if (strips > 1) load_box(a, barrier, stage.a[1], k, tile.row + kStripSpacing, 0);
          b.load(stage, barrier, k);
        });
      }
    };
    if constexpr (kGathers) {
      const int fetched = GatheredRows::fetch(operands.rows, tile.row, kStripSpacing, tile.end);
      const GatheredRows rows[] = {{fetched, 0}, {fetched, 1}};
#pragma unroll 1
      for (int k = 0; k < operands.stages * kBox; k += kBox) {
        producer.issue_loads(
            weights.bytes(),
            [&](Stage& stage, TransactionBarrier& barrier) { weights.load(stage, barrier, k); },
            [&](Stage& stage) {
              if (strips > 0) rows[0].load(stage.a[0], operands.source, k);
              if (strips > 1) rows[1].load(stage.a[1], operands.source, k);
            });
      }
    } else {
      load_stages(operands.a, weights, operands.stages);
    }
    load_stages(operands.lora_activations, operand_b(operands.lora_factor, tile), operands.lora_stages);
  }

  template <class Epilogue>
  __device__ __forceinline__ void consume(Consumer& consumer, Epilogue& epilogue) const {
    const int stages = operands.stages + operands.lora_stages;
    for (GroupTile tile; consumer.read_tile_info(tile);) {
      const int strip = tile.row + consumer.first_row() / kBox * kStripSpacing;
      if (__all_sync(kAllLanes, strip >= tile.end)) {
        consumer.skip_stages(stages);
        continue;
      }
      const int row = strip + consumer.first_row() % kBox;
      const TileCoord coord{tile.n_index * kTileWidth, row < tile.end ? row : kNoRow};
      float acc[kAccumulators];
      consumer.mainloop<Bf16Mma<true, kTransposed>, true>(stages * kStageSteps, false, acc, epilogue);
      consumer.begin_epilogue(epilogue, acc, coord);
    }
    consumer.finish_epilogue(epilogue);
  }
};

}  // namespace tigon::sm90
