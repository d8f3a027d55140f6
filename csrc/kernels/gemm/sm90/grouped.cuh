// The producer and consumer loops of Hopper's grouped GEMMs.
//
// A cluster takes 256 rows of one group, and multicasts its weights. A warpgroup skips a strip of 64 rows
// that is past the group's end. A group's last 128 rows or fewer make a short tile, whose time goes to
// waiting for the weights. So each block takes all those rows with different columns, which doubles the loads
// in flight.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/sm90/epilogues.cuh"
#include "kernels/gemm/sm90/gather.cuh"
#include "kernels/gemm/sm90/tile_scheduler.cuh"

namespace tigon::sm90 {

constexpr int kClusterRows = kClusterSize * kTileM;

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
  TileSchedule schedule;

  static GroupOperands of(const GroupedGemm& op, const Gpu& gpu, int64_t width, int64_t tile_width = kTileN) {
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
            .width = static_cast<int>(width),
            .schedule = TileSchedule::dynamic(gpu)};
  }
};

struct alignas(16) GroupTile {
  int group;
  int row;  // the first row of this block's first strip
  int end;
  int n_index;
  int strip_spacing;
  bool is_last;  // whether the block has no further tile

  // If the blocks share their columns, the cluster's four strips alternate between them.
  __device__ bool multicasts() const { return strip_spacing > kBox; }
  __device__ int strip_row(int strip) const { return row + strip * strip_spacing; }
};

// Work items run through the groups in order, each group's whole tiles before its short ones. So all clusters
// advance through the groups together, and share their operands in L2. No loads are issued during the search
// for a tile, so a whole warp searches, with a lane for each of 32 groups.
//
// If kSupportsDense, the offsets may be null for a dense GEMM, whose whole tiles are rasterized down a band
// in M and then along N.
template <bool kSupportsDense = false>
class GroupedTileScheduler {
  static constexpr int kBand = 8;

 public:
  __device__ explicit GroupedTileScheduler(const GroupOperands& operands)
      : operands_(operands), items_(operands.schedule, /*is_leader=*/threadIdx.x == 0) {
    scan(0);
  }

  __device__ void finish() const { items_.finish(); }

  // The tile's group is negative after the last tile.
  __device__ __forceinline__ GroupTile next() {
    const int item = items_.next();
    uint32_t found = 0;
    while ((found = __ballot_sync(kAllLanes, item < items_end_)) == 0) {
      first_group_ += kWarpSize;
      if (first_group_ >= operands_.groups) return {.group = -1};
      scan(__reduce_max_sync(kAllLanes, items_end_));
    }
    const int lane = __ffs(found) - 1;
    const Group group = group_at(first_group_ + lane);
    const int tiles_n = operands_.tiles_n;
    const int whole_items = group.whole_tiles() * tiles_n;
    const uint32_t index = item - __shfl_sync(kAllLanes, items_end_, lane) + items_of(group);
    const bool is_whole = index < whole_items;

    int m_index = group.whole_tiles();
    int n_index = (index - whole_items) * kClusterSize;
    if (is_whole) {
      m_index = index / tiles_n;
      n_index = index % tiles_n;
    }
    if (is_dense() && is_whole) {
      const int band_start = m_index / kBand * kBand;
      const int height = min(kBand, group.whole_tiles() - band_start);
      const int in_band = index - band_start * tiles_n;
      m_index = band_start + in_band % height;
      n_index = in_band / height;
    }
    const int rank = blockIdx.x % kClusterSize;
    const bool multicasts = is_whole || n_index + 1 == tiles_n;
    return {.group = uniform(first_group_ + lane),
            .row = uniform(group.begin + m_index * kClusterRows + (multicasts ? rank * kBox : 0)),
            .end = uniform(group.end),
            .n_index = uniform(n_index + (multicasts ? 0 : rank)),
            .strip_spacing = uniform(multicasts ? kClusterSize * kBox : kBox)};
  }

 private:
  struct Group {
    int begin;
    int end;

    __device__ int whole_tiles() const { return (end - begin + kTileM - 1) / kClusterRows; }
    __device__ bool has_short_tile() const { return end - begin > kClusterRows * whole_tiles(); }
  };

  // Moves a value that all lanes share into a uniform register, from where TMA reads it.
  static __device__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

  // A cluster takes a group's short tiles in pairs. If one is left over, its blocks share that as usual.
  __device__ int short_tiles_n() const { return (operands_.tiles_n + 1) / kClusterSize; }
  __device__ bool is_dense() const { return kSupportsDense && operands_.offsets == nullptr; }

  __device__ __forceinline__ Group group_at(int index) const {
    if (index >= operands_.groups) return {0, 0};
    if (is_dense()) return {0, operands_.height};
    return {__ldg(operands_.offsets + index), __ldg(operands_.offsets + index + 1)};
  }

  __device__ int items_of(const Group& group) const {
    return group.whole_tiles() * operands_.tiles_n + (group.has_short_tile() ? short_tiles_n() : 0);
  }

  // Numbers the items of the 32 groups from `first_group_` on, which follow `items_before` others.
  __device__ __forceinline__ void scan(int items_before) {
    items_end_ = items_of(group_at(first_group_ + WarpTeam::lane()));
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int before = __shfl_up_sync(kAllLanes, items_end_, step);
      if (WarpTeam::lane() >= step) items_end_ += before;
    }
    items_end_ += items_before;
  }

  const GroupOperands& operands_;
  LookaheadTileScheduler items_;
  int first_group_ = 0;
  int items_end_;  // where the items of this lane's group end
};

template <bool kTransposed, bool kGathers, bool kInterleaved = false>
struct GroupPipeline {
  static constexpr int kTileWidth = kInterleaved ? kTileN / 2 : kTileN;

  const GroupOperands& operands;

  template <class Epilogue>
  __device__ __forceinline__ void run(Epilogue epilogue) const {
    run_with([&](Consumer consumer) TIGON_INLINE_LAMBDA { consume(consumer, epilogue); });
  }

  template <bool kSupportsDense = false, class Consume>
  __device__ __forceinline__ void run_with(const Consume& consume) const {
    run_with<kSupportsDense>(consume, [&](const GroupTile& tile) { return operand_b(operands.b, tile); });
  }

  // weights_of(tile) returns what loads the tile's weights, as an OperandB does.
  template <bool kSupportsDense, class Consume, class WeightsOf>
  __device__ __forceinline__ void run_with(const Consume& consume, const WeightsOf& weights_of) const {
    const auto produce = [&](Producer<kGathers> producer) TIGON_INLINE_LAMBDA {
      GroupedTileScheduler<kSupportsDense> scheduler(operands);
      GroupTile tile = scheduler.next();
      // The indices of a tile's rows are loaded while the tile before it runs.
      const auto load_index = [&](const GroupTile& of) {
        return kGathers ? load_row_index(operands.rows, of.row, of.strip_spacing, of.end) : 0;
      };
      for (int index = load_index(tile); tile.group >= 0;) {
        const GroupTile next = scheduler.next();
        tile.is_last = next.group < 0;
        const int next_index = load_index(next);
        if (kGathers || cute::elect_one_sync()) issue_loads(producer, tile, index, weights_of(tile));
        __syncwarp();
        tile = next;
        index = next_index;
      }
      if (kGathers || cute::elect_one_sync()) producer.publish_end();
      scheduler.finish();
    };
    run_pipeline<kGathers, 1, /*kWholeWarp=*/true>(produce, consume);
  }

  // Loads a tile's boxes of the B operand, which is the weights or a LoRA factor.
  struct OperandB {
    const CUtensorMap& map;
    int group;
    int first;
    int width;
    int count;
    bool multicasts;

    __device__ uint32_t bytes() const { return count * kBoxBytes; }
    __device__ __forceinline__ void load(Stage& stage, TransactionBarrier& barrier, int k) const {
      const auto load_if_inside = [&](int box, bool multicast) {
        const int n = first + (kInterleaved ? box / 2 * kBox + box % 2 * width : box * kBox);
        if (box < count)
          load_box(map, barrier, stage.b[box], kTransposed ? k : n, kTransposed ? n : k, group, multicast);
      };
      if (multicasts) {
#pragma unroll
        for (int box = 0; box < kChunks; box += kClusterSize)
          load_if_inside(box + blockIdx.x % kClusterSize, true);
      } else {
#pragma unroll
        for (int box = 0; box < kChunks; ++box) load_if_inside(box, false);
      }
    }
  };

  __device__ __forceinline__ OperandB operand_b(const CUtensorMap& map, const GroupTile& tile) const {
    const int first = tile.n_index * kTileWidth;
    return {map,
            tile.group,
            first,
            operands.width,
            boxes_within(operands.width - first, kTileWidth) * (kTileN / kTileWidth),
            tile.multicasts()};
  }

  template <class Weights>
  __device__ __forceinline__ void issue_loads(Producer<kGathers>& producer, const GroupTile& tile,
                                              int row_index, const Weights& weights) const {
    producer.publish_tile_info(tile);
    const int strips = (tile.row < tile.end) + (tile.strip_row(1) < tile.end);
    const auto load_stages = [&](const CUtensorMap& a, const auto& b, int stages) {
#pragma unroll 1
      for (int k = 0; k < stages * kBox; k += kBox) {
        producer.issue_loads(b.bytes() + strips * kBoxBytes, [&](Stage& stage, TransactionBarrier& barrier) {
          if (strips > 0) load_box(a, barrier, stage.a[0], k, tile.row, 0);
          if (strips > 1) load_box(a, barrier, stage.a[1], k, tile.strip_row(1), 0);
          b.load(stage, barrier, k);
        });
      }
    };
    if constexpr (kGathers) {
      // Advancing before the copies, and not after them, spares a wait for them to read their addresses.
      GatheredRows<2> rows(operands.source, -kBox, row_index);
#pragma unroll 1
      for (int k = 0; k < operands.stages * kBox; k += kBox) {
        producer.issue_loads(
            weights.bytes(),
            [&](Stage& stage, TransactionBarrier& barrier) { weights.load(stage, barrier, k); },
            [&](Stage& stage) {
              // A strip past the group's end gets zeros, because ptxas would give predicated copies one
              // address register.
              rows.advance();
              rows.load(stage.a[0], 0);
              rows.load(stage.a[1], 1);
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
      const int strip = tile.strip_row(consumer.first_row() / kBox);
      if (__all_sync(kAllLanes, strip >= tile.end)) {
        consumer.skip_stages(stages);
        continue;
      }
      const int row = strip + consumer.first_row() % kBox;
      const TileCoord coord{tile.n_index * kTileWidth, row < tile.end ? row : kNoRow};
      if constexpr (requires { epilogue.prefetch(coord); }) {
        if (tile.is_last) epilogue.prefetch(coord);
      }
      float acc[kAccumulators];
      consumer.mainloop<Bf16Mma<true, kTransposed>, true>(stages * kStageSteps, false, acc, epilogue);
      consumer.begin_epilogue(epilogue, acc, coord);
    }
    consumer.finish_epilogue(epilogue);
  }
};

}  // namespace tigon::sm90
