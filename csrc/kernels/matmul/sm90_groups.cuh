// The Hopper products whose rows are in groups, up to their epilogues.
//
// A pair of blocks takes 256 rows of one group, and shares its weights. The four warpgroups' strips alternate
// between the blocks, and one whose strip is past the group's end rests. So a group's last 128 rows or fewer
// take half a tile's time.
#pragma once

#include "kernels/matmul/matmul.h"
#include "kernels/matmul/sm90_gather.cuh"
#include "kernels/matmul/sm90_pipeline.cuh"

namespace tigon::sm90 {

constexpr int kPairRows = kPairBlocks * kTileM;
constexpr int kStripSpacing = kPairBlocks * kBox;

struct GroupOperands {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap thin;
  CUtensorMap factor;
  Matrix source;
  const int32_t* rows;
  const int32_t* offsets;
  int groups;
  int stages;
  int extra_stages;
  int tiles_across;
  int up_row;  // where the weights' second half starts, if tiles alternate between the halves

  static GroupOperands of(const GroupedProduct& op, int64_t tiles_across, int64_t up_row = 0) {
    const bool has_extra = op.extra.thin.present();
    return {.a = tensor_map(op.a, 1, kBox),
            .b = tensor_map(op.b, op.groups.count, kBox),
            .thin = has_extra ? tensor_map(op.extra.thin, 1, kBox) : CUtensorMap{},
            .factor = has_extra ? tensor_map(op.extra.factor, op.groups.count, kBox) : CUtensorMap{},
            .source = op.a,
            .rows = op.a_rows,
            .offsets = op.groups.offsets,
            .groups = static_cast<int>(op.groups.count),
            .stages = static_cast<int>(ceil_div(op.a.cols, kBox)),
            .extra_stages = static_cast<int>(ceil_div(op.extra.thin.cols, kBox)),
            .tiles_across = static_cast<int>(tiles_across),
            .up_row = static_cast<int>(up_row)};
  }
};

struct GroupTile {
  int group;
  int row;  // of this block's first strip
  int end;
  int across;
};

// Whole tiles and half tiles are dealt out separately, so each pair gets as many of both as any other, and all
// move through the groups together, sharing their operands in L2.
class GroupWalk {
 public:
  __device__ explicit GroupWalk(const GroupOperands& operands) : operands_(operands) {}

  __device__ __forceinline__ bool next(GroupTile& tile) {
    const int across = operands_.tiles_across;
    const int pairs = gridDim.x / kPairBlocks;
    for (; group_ < operands_.groups; ++group_) {
      const int begin = __ldg(operands_.offsets + group_);
      const int end = __ldg(operands_.offsets + group_ + 1);
      const int first = begin + blockIdx.x % kPairBlocks * kBox;
      const int wholes = (end - begin + kPairRows / 2 - 1) / kPairRows;
      const int halves = end - begin > wholes * kPairRows ? 1 : 0;
      if (whole_ < wholes * across) {
        tile = {group_, first + whole_ / across * kPairRows, end, whole_ % across};
        whole_ += pairs;
        return true;
      }
      if (half_ < halves * across) {
        tile = {group_, first + wholes * kPairRows, end, half_};
        half_ += pairs;
        return true;
      }
      whole_ -= wholes * across;
      half_ -= halves * across;
    }
    return false;
  }

 private:
  const GroupOperands& operands_;
  int group_ = 0;
  int whole_ = blockIdx.x / kPairBlocks;
  int half_ = (gridDim.x - 1 - blockIdx.x) / kPairBlocks;
};

template <bool kTransposed, bool kGathers, bool kInterleaved = false>
struct GroupPipeline {
  static constexpr int kTileWidth = kInterleaved ? kTileN / 2 : kTileN;

  const GroupOperands& operands;

  // Sends a tile's stages. One thread calls each_stage(how many are left) as they go.
  template <class EachStage>
  __device__ __forceinline__ void send(Producer<kGathers>& producer, const GroupTile& tile,
                                       const EachStage& each_stage) const {
    const int strips = (tile.row < tile.end) + (tile.row + kStripSpacing < tile.end);
    const auto send_boxes = [&](const CUtensorMap& a, const CUtensorMap& b, int k) {
      producer.send(sizeof(Stage::b) + strips * kBoxBytes, [&](Stage& stage, TransferBarrier& barrier) {
        if (strips > 0) load_box(a, barrier, stage.a[0], k, tile.row, 0);
        if (strips > 1) load_box(a, barrier, stage.a[1], k, tile.row + kStripSpacing, 0);
        load_weights(b, stage, barrier, tile, k);
      });
    };
    if constexpr (kGathers) {
      const int fetched = PickedRows::fetch(operands.rows, tile.row, kStripSpacing, tile.end);
      const PickedRows rows[] = {{fetched, 0}, {fetched, 1}};
#pragma unroll 1
      for (int index = 0; index < operands.stages; ++index) {
        producer.send(
            sizeof(Stage::b),
            [&](Stage& stage, TransferBarrier& barrier) {
              load_weights(operands.b, stage, barrier, tile, index * kBox);
              each_stage(operands.stages - index);
            },
            [&](Stage& stage) {
              if (strips > 0) rows[0].load(stage.a[0], operands.source, index * kBox);
              if (strips > 1) rows[1].load(stage.a[1], operands.source, index * kBox);
            });
      }
    } else {
#pragma unroll 1
      for (int index = 0; index < operands.stages; ++index) send_boxes(operands.a, operands.b, index * kBox);
    }
#pragma unroll 1
    for (int index = 0; index < operands.extra_stages; ++index)
      send_boxes(operands.thin, operands.factor, index * kBox);
  }

  // Calls finish(place across, this warp's first row, sums) for each strip that has rows in its group, and before the
  // products, start(that row). `finish` receives `side_stages` more stages.
  template <class Start, class Finish>
  __device__ __forceinline__ void consume(Consumer& consumer, int side_stages, const Start& start,
                                          const Finish& finish) const {
    const int stages = operands.stages + operands.extra_stages;
    GroupWalk walk(operands);
    for (GroupTile tile; walk.next(tile);) {
      const int strip = tile.row + consumer.first_row() / kBox * kStripSpacing;
      if (__all_sync(kAllLanes, strip >= tile.end)) {
        consumer.skip(stages + side_stages);
        continue;
      }
      const int row = strip + consumer.first_row() % kBox;
      if (row < tile.end) start(row);
      float sums[kSums] = {};
      consumer.multiply<true, kTransposed, true>(stages * kStageSteps, sums);
      if (row < tile.end) {
        finish(tile.across, row, sums);
      } else {
        consumer.skip(side_stages);
      }
    }
  }

  __device__ void load_weights(const CUtensorMap& map, Stage& stage, TransferBarrier& barrier,
                               const GroupTile& tile, int k) const {
    const int block = blockIdx.x % kPairBlocks;
#pragma unroll
    for (int pair = 0; pair < kTileN / kBox / kPairBlocks; ++pair) {
      const int box = pair * kPairBlocks + block;
      const int place =
          tile.across * kTileWidth + (kInterleaved ? pair * kBox + block * operands.up_row : box * kBox);
      load_box(map, barrier, stage.b[box], kTransposed ? k : place, kTransposed ? place : k, tile.group, true);
    }
  }
};

}  // namespace tigon::sm90
