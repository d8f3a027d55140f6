// The Hopper products whose rows are in groups.
//
// A pair of blocks takes 256 rows of one group, and shares its weights. The four warpgroups' strips alternate
// between the blocks, and one whose strip is past the group's end rests. So a group's last 128 rows or fewer
// take half a tile's time.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/sm90/epilogues.cuh"
#include "kernels/gemm/sm90/gather.cuh"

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
  int height;  // of the product
  int width;   // of the product, or if tiles alternate between its halves, of one

  static GroupOperands of(const GroupedGemm& op, int64_t width, int64_t tile_width = kTileN) {
    const bool has_extra = op.lora.thin.present();
    return {.a = tensor_map(op.a, 1, kBox),
            .b = tensor_map(op.b, op.groups.count, kBox),
            .thin = has_extra ? tensor_map(op.lora.thin, 1, kBox) : CUtensorMap{},
            .factor = has_extra ? tensor_map(op.lora.factor, op.groups.count, kBox) : CUtensorMap{},
            .source = op.a,
            .rows = op.a_rows,
            .offsets = op.groups.offsets,
            .groups = static_cast<int>(op.groups.count),
            .stages = static_cast<int>(ceil_div(op.a.cols, kBox)),
            .extra_stages = static_cast<int>(ceil_div(op.lora.thin.cols, kBox)),
            .tiles_across = static_cast<int>(ceil_div(width, tile_width)),
            .height = static_cast<int>(op.out.present() ? op.out.rows : op.a.rows),
            .width = static_cast<int>(width)};
  }
};

struct alignas(16) GroupTile {
  int group;
  int row;  // of this block's first strip
  int end;
  int across;
};

// Whole tiles and half tiles are dealt out separately, so each pair gets as many of both as any other, and
// all move through the groups together, sharing their operands in L2.
//
// If it serves dense products too, the offsets are optional, and whole tiles run down a band and then across.
template <bool kServesDense = false>
class GroupWalk {
  static constexpr int kBand = 8;

 public:
  __device__ explicit GroupWalk(const GroupOperands& operands) : operands_(operands) {}

  __device__ __forceinline__ bool next(GroupTile& tile) {
    const int across = operands_.tiles_across;
    const int pairs = gridDim.x / kPairBlocks;
    for (; group_ < operands_.groups; ++group_) {
      const bool is_dense = kServesDense && operands_.offsets == nullptr;
      const int begin = is_dense ? 0 : __ldg(operands_.offsets + group_);
      const int end = is_dense ? operands_.height : __ldg(operands_.offsets + group_ + 1);
      const int first = begin + blockIdx.x % kPairBlocks * kBox;
      const int wholes = (end - begin + kPairRows / 2 - 1) / kPairRows;
      const int halves = end - begin > wholes * kPairRows ? 1 : 0;
      if (whole_ < wholes * across) {
        tile = {group_, first + whole_ / across * kPairRows, end, whole_ % across};
        if (is_dense) {
          const int top = whole_ / (kBand * across) * kBand;
          const int height = min(kBand, wholes - top);
          const int place = whole_ - top * across;
          tile = {group_, first + (top + place % height) * kPairRows, end, place / height};
        }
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

  template <class Epilogue>
  __device__ __forceinline__ void run(Epilogue epilogue) const {
    run_pipeline<kGathers>(
        [&](Producer<kGathers> producer) {
          GroupWalk<> walk(operands);
          for (GroupTile tile; walk.next(tile);) send(producer, tile);
          producer.announce_end();
        },
        [&](Consumer consumer) TIGON_INLINE_LAMBDA { consume(consumer, epilogue); });
  }

  // A matrix in boxes, as the weights or an adapter's factor.
  struct Boxes {
    const CUtensorMap& map;
    int group;
    int first;
    int width;
    int count;

    __device__ uint32_t bytes() const { return count * kBoxBytes; }
    __device__ __forceinline__ void load(Stage& stage, TransferBarrier& barrier, int k) const {
#pragma unroll 1
      for (int box = blockIdx.x % kPairBlocks; box < count; box += kPairBlocks) {
        const int n = first + (kInterleaved ? box / 2 * kBox + box % 2 * width : box * kBox);
        load_box(map, barrier, stage.b[box], kTransposed ? k : n, kTransposed ? n : k, group, true);
      }
    }
  };

  __device__ __forceinline__ Boxes boxes_of(const CUtensorMap& map, const GroupTile& tile) const {
    const int first = tile.across * kTileWidth;
    return {map, tile.group, first, operands.width,
            boxes_within(operands.width - first, kTileWidth) * (kTileN / kTileWidth)};
  }

  __device__ __forceinline__ void send(Producer<kGathers>& producer, const GroupTile& tile) const {
    send(producer, tile, boxes_of(operands.b, tile));
  }

  template <class Weights>
  __device__ __forceinline__ void send(Producer<kGathers>& producer, const GroupTile& tile,
                                       const Weights& weights) const {
    producer.announce(tile);
    const int strips = (tile.row < tile.end) + (tile.row + kStripSpacing < tile.end);
    const auto send_boxes = [&](const CUtensorMap& a, const auto& b, int stages) {
#pragma unroll 1
      for (int k = 0; k < stages * kBox; k += kBox) {
        producer.send(b.bytes() + strips * kBoxBytes, [&](Stage& stage, TransferBarrier& barrier) {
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
        producer.send(
            weights.bytes(), [&](Stage& stage, TransferBarrier& barrier) { weights.load(stage, barrier, k); },
            [&](Stage& stage) {
              if (strips > 0) rows[0].load(stage.a[0], operands.source, k);
              if (strips > 1) rows[1].load(stage.a[1], operands.source, k);
            });
      }
    } else {
      send_boxes(operands.a, weights, operands.stages);
    }
    send_boxes(operands.thin, boxes_of(operands.factor, tile), operands.extra_stages);
  }

  template <class Epilogue>
  __device__ __forceinline__ void consume(Consumer& consumer, Epilogue& epilogue) const {
    const int stages = operands.stages + operands.extra_stages;
    for (GroupTile tile; consumer.read_note(tile);) {
      const int strip = tile.row + consumer.first_row() / kBox * kStripSpacing;
      if (__all_sync(kAllLanes, strip >= tile.end)) {
        consumer.skip(stages);
        continue;
      }
      const int row = strip + consumer.first_row() % kBox;
      const Corner corner{tile.across * kTileWidth, row < tile.end ? row : kNoRow};
      float sums[kSums];
      consumer.multiply<Bf16Step<true, kTransposed>, true>(stages * kStageSteps, false, sums, epilogue);
      consumer.hold(epilogue, sums, corner);
    }
    consumer.finish(epilogue);
  }
};

}  // namespace tigon::sm90
