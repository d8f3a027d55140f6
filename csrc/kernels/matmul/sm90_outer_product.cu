// Weights' gradients on Hopper. A pair of blocks shares b where it can, since that is the wider operand. Rows
// that are gathered cannot be shared, so if they are b's, the product is made transposed.
#include "kernels/matmul/problem.cuh"
#include "kernels/matmul/sm90_gather.cuh"
#include "kernels/matmul/sm90_gradient_stores.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Arguments {
  CUtensorMap a;
  CUtensorMap b;
  Results results;
  GroupedOuterProduct op;
  bool shares_b;
  int pairs_across;
  int pairs_per_group;

  __device__ int height() const { return static_cast<int>(op.a.cols); }
  __device__ int width() const { return results.width; }

  // A tile takes as long as its group is large, so dealing them out by size balances the blocks.
  __device__ __forceinline__ bool find(int round, Tile& tile) const {
    const int index = (round * gridDim.x + blockIdx.x) / kPairBlocks;
    const int rank = index / pairs_per_group;
    if (rank >= op.groups.count) return false;
    const int32_t* offsets = op.groups.offsets;
    const int group = op.groups.by_size != nullptr ? __ldg(op.groups.by_size + rank) : rank;
    const auto own = [](int pair, bool is_split) {
      return is_split ? pair * kPairBlocks + static_cast<int>(blockIdx.x) % kPairBlocks : pair;
    };
    tile = {.group = group,
            .m = own(index % pairs_per_group / pairs_across, shares_b) * kTileM,
            .m_end = height(),
            .n = own(index % pairs_across, !shares_b) * kTileN,
            .k = offsets != nullptr ? __ldg(offsets + group) : 0,
            .k_end = offsets != nullptr ? __ldg(offsets + group + 1) : static_cast<int>(op.a.rows)};
    return true;
  }
};

template <int kBoxes>
__device__ __forceinline__ void load(const CUtensorMap& map, char (&boxes)[kBoxes][kBoxBytes], int count,
                                     TransferBarrier& barrier, int first, int k, bool shared) {
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    if (box < count && (!shared || box % kPairBlocks == blockIdx.x % kPairBlocks))
      load_box(map, barrier, boxes[box], first + box * kBox, k, 0, shared);
  }
}

template <bool kGathers>
__device__ __forceinline__ void send(const Arguments& arguments, Producer<kGathers>& producer,
                                     const Tile& tile) {
  const int a_boxes = boxes_within(arguments.height() - tile.m, kTileM);
  const int b_boxes = boxes_within(arguments.width() - tile.n, kTileN);
  if constexpr (kGathers) {
    const auto fetch = [&](int k) { return PickedRows::fetch(arguments.op.a_rows, k, kBox, tile.k_end); };
    // The indices come two stages ahead of the rows.
    for (int k = tile.k, next = fetch(k); k < tile.k_end;) {
      const int fetched = next;
      next = fetch(k + 2 * kBox);
#pragma unroll 1
      for (int box = 0; box < 2 && k < tile.k_end; ++box, k += kBox) {
        const PickedRows rows(fetched, box);
        producer.send(
            b_boxes * kBoxBytes,
            [&](Stage& stage, TransferBarrier& barrier) {
              load(arguments.b, stage.b, b_boxes, barrier, tile.n, k, true);
            },
            [&](Stage& stage) {
              rows.load(stage.a[0], arguments.op.a, tile.m);
              rows.load(stage.a[1], arguments.op.a, tile.m + kBox);
            });
      }
    }
  } else {
    for (int k = tile.k; k < tile.k_end; k += kBox) {
      producer.send((a_boxes + b_boxes) * kBoxBytes, [&](Stage& stage, TransferBarrier& barrier) {
        load(arguments.a, stage.a, a_boxes, barrier, tile.m, k, !arguments.shares_b);
        load(arguments.b, stage.b, b_boxes, barrier, tile.n, k, arguments.shares_b);
      });
    }
  }
}

__device__ const float* seed_at(const Arguments& arguments, const Tile& tile, int row, int col) {
  return arguments.op.seed.at<float>(int64_t{tile.group} * arguments.height() + row, col);
}

__device__ __forceinline__ void load_seed(const Arguments& arguments, const Tile& tile, int row,
                                          float (&sums)[kSums]) {
  const int lane = WarpTeam::lane();
#pragma unroll
  for (int i = 0; i < kSums; i += 2) {
    const int r = row + lane / 4 + i / 2 % 2 * 8;
    const int c = tile.n + i / 4 * 8 + lane % 4 * 2;
    const auto* seed = reinterpret_cast<const float2*>(seed_at(arguments, tile, r, c));
    const float2 pair = r < tile.m_end && c < arguments.width() ? __ldcs(seed) : float2{};
    sums[i] = pair.x;
    sums[i + 1] = pair.y;
  }
}

// Starts this warp's strip of a tile's seed on its way to L2.
__device__ void prefetch_seed(const Arguments& arguments, const Tile& tile, int row) {
  const int r = row + WarpTeam::lane();
  if (WarpTeam::lane() >= kWarpRows || r >= tile.m_end || tile.n >= arguments.width()) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(seed_at(arguments, tile, r, tile.n)),
               "r"(smaller(kTileN, arguments.width() - tile.n) * 4));
}

template <bool kSeeds, class Epilogue>
__device__ __forceinline__ void consume(const Arguments& arguments, Consumer& consumer, Epilogue epilogue) {
  const GroupedOuterProduct& op = arguments.op;
  const bool has_seed = kSeeds && op.seed.present();
  Tile next;
  bool more = arguments.find(0, next);
  for (int round = 1; more; ++round) {
    const Tile tile = next;
    more = arguments.find(round, next);
    // Rows past a group's end belong to the next group, so the steps must stop short of them.
    const int steps = (tile.k_end - tile.k + kStep - 1) / kStep;
    const int row = tile.m + consumer.first_row();
    const bool is_outside = row / kBox * kBox >= tile.m_end || tile.n >= arguments.width();
    if (__all_sync(kAllLanes, is_outside || (steps == 0 && op.accumulate && !has_seed))) {
      consumer.skip((steps + kStageSteps - 1) / kStageSteps);
      continue;
    }
    float sums[kSums];
    if (has_seed) {
      load_seed(arguments, tile, row, sums);
      if (more) prefetch_seed(arguments, next, next.m + consumer.first_row());
    }
    consumer.multiply<false, false, false>(steps, has_seed, sums, epilogue);
    if (kSeeds && op.scale != nullptr) {
      const float scale = *op.scale;
#pragma unroll
      for (float& sum : sums) sum *= scale;
    }
    consumer.hold(epilogue, sums, {tile.n, row, tile.group});
  }
  consumer.finish(epilogue);
}

template <bool kGathers, class Epilogue>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_outer_product(const __grid_constant__ Arguments arguments) {
  run_pipeline<kGathers>(
      [&](Producer<kGathers> producer) {
        Tile tile;
        for (int round = 0; arguments.find(round, tile); ++round) send(arguments, producer, tile);
      },
      [&](Consumer consumer) { consume<!kGathers>(arguments, consumer, Epilogue{arguments.results}); });
}

struct Pairing {
  bool shares_b;
  int64_t across;
  int64_t count;
};

Pairing pairing_for(const GroupedOuterProduct& op) {
  const int64_t down = ceil_div(op.a.cols, kTileM);
  const int64_t across = ceil_div(op.b.cols, kTileN);
  const Pairing in_m{true, across, ceil_div(down, kPairBlocks) * across};
  const Pairing in_n{false, ceil_div(across, kPairBlocks), down * ceil_div(across, kPairBlocks)};
  // An odd count costs an idle tile in each column.
  return op.a_rows != nullptr || down > 32 || in_m.count <= in_n.count ? in_m : in_n;
}

template <bool kGathers, class Narrow, class Wide>
void launch_with(const GroupedOuterProduct& op, uint32_t out_box_rows, const Gpu& gpu) {
  const Pairing pairing = pairing_for(op);
  launch(
      gpu,
      op.out.dtype == DType::f32 ? sm90_outer_product<kGathers, Wide> : sm90_outer_product<kGathers, Narrow>,
      pipeline_grid(gpu),
      Arguments{.a = tensor_map(op.a, 1, kBox),
                .b = tensor_map(op.b, 1, kBox),
                .results = {.out = tensor_map(op.out, op.groups.count, out_box_rows),
                            .width = static_cast<int>(op.b.cols),
                            .accumulates = op.accumulate},
                .op = op,
                .shares_b = pairing.shares_b,
                .pairs_across = static_cast<int>(pairing.across),
                .pairs_per_group = static_cast<int>(pairing.count)});
}

}  // namespace

int64_t sm90_tiles(const GroupedOuterProduct& op) {
  return ceil_div(op.a.cols, kTileM) * ceil_div(op.b.cols, kTileN);
}

void run_sm90(const GroupedOuterProduct& op, const Gpu& gpu) {
  if (op.a_rows != nullptr) return launch_with<true, Store, StoreWide>(op, kWarpRows, gpu);
  if (op.b_rows == nullptr) return launch_with<false, Store, StoreWide>(op, kWarpRows, gpu);
  GroupedOuterProduct swapped = op;
  std::swap(swapped.a, swapped.b);
  std::swap(swapped.a_rows, swapped.b_rows);
  launch_with<true, StoreTransposed, StoreWideTransposed>(swapped, kBox, gpu);
}

}  // namespace tigon
