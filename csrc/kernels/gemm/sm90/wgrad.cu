// The wgrad GEMMs on Hopper. Where it can, a cluster multicasts b, because that is the wider operand.
// Gathered rows cannot be multicast, so if b is gathered, the GEMM is computed transposed.
#include <vector>

#include "kernels/gemm/problem.cuh"
#include "kernels/gemm/sm90/gather.cuh"
#include "kernels/gemm/sm90/tile_scheduler.cuh"
#include "kernels/gemm/sm90/wgrad_epilogues.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Term {
  CUtensorMap b;
  Matrix a;
  const int32_t* a_rows;
  const int32_t* offsets;

  __device__ void set_k_range(Tile& tile) const {
    tile.k = offsets != nullptr ? __ldg(offsets + tile.group) : 0;
    tile.k_end = offsets != nullptr ? __ldg(offsets + tile.group + 1) : static_cast<int>(a.rows);
  }
};

// Only the kernels that gather take more than one term.
struct Arguments {
  CUtensorMap a;
  Term terms[kMaxWgradTerms];
  Results results;
  GroupedWgrad op;  // the first term
  TileSchedule schedule;
  int term_count;
  bool multicasts_b;
  int clusters_n;
  int clusters_per_group;
  int band;  // Tiles are rasterized down a band of this many clusters in M, and then along N.

  __device__ int height() const { return static_cast<int>(op.a.cols); }
  __device__ int width() const { return results.width; }

  // A tile's time is proportional to its group's size, so the largest groups come first.
  __device__ __forceinline__ bool find_tile(int index, Tile& tile) const {
    const int rank = index / clusters_per_group;
    if (rank >= op.groups.count) return false;
    const int group = op.groups.by_size != nullptr ? __ldg(op.groups.by_size + rank) : rank;
    const auto tile_index = [](int cluster, bool is_split) {
      return is_split ? cluster * kClusterSize + static_cast<int>(blockIdx.x) % kClusterSize : cluster;
    };
    const int in_group = index % clusters_per_group;
    const int band_start = in_group / (band * clusters_n) * band;
    const int band_height = min(band, clusters_per_group / clusters_n - band_start);
    const int in_band = in_group - band_start * clusters_n;
    tile = {.group = group,
            .m = tile_index(band_start + in_band % band_height, multicasts_b) * kTileM,
            .m_end = height(),
            .n = tile_index(in_band / band_height, !multicasts_b) * kTileN};
    terms[0].set_k_range(tile);
    return true;
  }
};

// The TileInfo of a tile. The consumers look up the next tile while they compute this one. A tile with no
// rows in any term fills one empty stage, to carry this.
struct WorkItems {
  int current;
  int next;
};

template <int kBoxes>
__device__ __forceinline__ void load_boxes(const CUtensorMap& map, char (&boxes)[kBoxes][kBoxBytes],
                                           int count, TransactionBarrier& barrier, int first, int k,
                                           bool multicast) {
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    if (box < count && (!multicast || box % kClusterSize == blockIdx.x % kClusterSize))
      load_box(map, barrier, boxes[box], first + box * kBox, k, 0, multicast);
  }
}

__device__ __forceinline__ void produce(const Arguments& arguments, Producer<false>& producer) {
  LookaheadTileScheduler scheduler(arguments.schedule, /*is_leader=*/true);
  Tile tile;
  for (WorkItems items{.current = scheduler.next()}; arguments.find_tile(items.current, tile);
       items.current = items.next) {
    items.next = scheduler.next();
    producer.publish_tile_info(items);
    if (tile.k == tile.k_end) producer.commit_empty_stage();
    const int a_boxes = boxes_within(arguments.height() - tile.m, kTileM);
    const int b_boxes = boxes_within(arguments.width() - tile.n, kTileN);
    for (int k = tile.k; k < tile.k_end; k += kBox) {
      producer.issue_loads((a_boxes + b_boxes) * kBoxBytes, [&](Stage& stage, TransactionBarrier& barrier) {
        load_boxes(arguments.a, stage.a, a_boxes, barrier, tile.m, k, !arguments.multicasts_b);
        load_boxes(arguments.terms[0].b, stage.b, b_boxes, barrier, tile.n, k, arguments.multicasts_b);
      });
    }
  }
  producer.publish_end();
  scheduler.finish();
}

// Loads one term of a tile. The indices of its rows are loaded two stages ahead, and `index` has the first.
__device__ __forceinline__ void gather_term(const Arguments& arguments, const Term& term,
                                            Producer<true>& producer, const Tile& tile, int index) {
  const int b_boxes = boxes_within(arguments.width() - tile.n, kTileN);
  for (int k = tile.k; k < tile.k_end;) {
    const int next_index = load_row_index(term.a_rows, k + 2 * kBox, kBox, tile.k_end);
#pragma unroll 1
    for (int box = 0; box < 2 && k < tile.k_end; ++box, k += kBox) {
      const GatheredRows<1> rows(term.a, tile.m, index, box);
      producer.issue_loads(
          b_boxes * kBoxBytes,
          [&](Stage& stage, TransactionBarrier& barrier) {
#pragma unroll
            for (int pair = 0; pair < kTileN / kBox / kClusterSize; ++pair) {
              const int own = pair * kClusterSize + blockIdx.x % kClusterSize;
              if (own < b_boxes) load_box(term.b, barrier, stage.b[own], tile.n + own * kBox, k, 0, true);
            }
          },
          [&](Stage& stage) {
            rows.load(stage.a[0], 0);
            rows.load(stage.a[1], 0, kBox);
          });
    }
    index = next_index;
  }
}

// Each term is looked up, and its first indices are loaded, while the one before it runs.
__device__ __forceinline__ void produce(const Arguments& arguments, Producer<true>& producer) {
  LookaheadTileScheduler scheduler(arguments.schedule, /*is_leader=*/threadIdx.x == 0);
  Tile next;
  int next_item = scheduler.next();
  int next_term = 0;
  bool is_empty = true;
  bool more = arguments.find_tile(next_item, next);
  const auto load_index = [&] {
    return more ? load_row_index(arguments.terms[next_term].a_rows, next.k, kBox, next.k_end) : -1;
  };
  for (int index = load_index(); more;) {
    const Tile tile = next;
    const Term& term = arguments.terms[next_term];
    if (next_term == 0) {
      const WorkItems items{next_item, scheduler.next()};
      producer.publish_tile_info(items);
      next_item = items.next;
      is_empty = true;
    }
    is_empty = is_empty && tile.k == tile.k_end;
    if (++next_term < arguments.term_count) {
      arguments.terms[next_term].set_k_range(next);
    } else {
      if (is_empty) producer.commit_empty_stage();
      next_term = 0;
      more = arguments.find_tile(next_item, next);
    }
    const int next_index = load_index();
    gather_term(arguments, term, producer, tile, index);
    index = next_index;
  }
  producer.publish_end();
  scheduler.finish();
}

__device__ const float* partial_at(const Arguments& arguments, const Tile& tile, int row, int col) {
  return arguments.op.partial.at<float>(int64_t{tile.group} * arguments.height() + row, col);
}

__device__ __forceinline__ void load_partial(const Arguments& arguments, const Tile& tile, int row,
                                             float (&acc)[kAccumulators]) {
  const int lane = WarpTeam::lane();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int r = row + lane / 4 + half * 8;
    const int columns = r < tile.m_end ? arguments.width() - tile.n : 0;
    const float* partial = partial_at(arguments, tile, r, tile.n + lane % 4 * 2);
#pragma unroll
    for (int col = 0; col < kTileN; col += 8) {
      const float2 pair = col < columns ? __ldcs(reinterpret_cast<const float2*>(partial + col)) : float2{};
      acc[col / 2 + half * 2] = pair.x;
      acc[col / 2 + half * 2 + 1] = pair.y;
    }
  }
}

// Prefetches this warp's strip of a tile of `partial` into L2.
__device__ void prefetch_partial(const Arguments& arguments, const Tile& tile, int row) {
  const int r = row + WarpTeam::lane();
  if (WarpTeam::lane() >= kWarpRows || r >= tile.m_end || tile.n >= arguments.width()) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(partial_at(arguments, tile, r, tile.n)),
               "r"(smaller(kTileN, arguments.width() - tile.n) * 4));
}

// Rows past a group's end belong to the next group, so the K steps must stop before them.
__device__ int steps_of(const Tile& tile) { return (tile.k_end - tile.k + kWgmmaK - 1) / kWgmmaK; }

template <bool kGathers, class Epilogue>
__device__ __forceinline__ void consume(const Arguments& arguments, Consumer& consumer, Epilogue epilogue) {
  constexpr bool kSupportsPartial = !kGathers;
  const GroupedWgrad& op = arguments.op;
  const int terms = kGathers ? arguments.term_count : 1;
  const bool has_partial = kSupportsPartial && op.partial.present();
  WorkItems items;
  Tile next;
  if (consumer.read_tile_info(items)) arguments.find_tile(items.current, next);
  while (consumer.read_tile_info(items)) {
    Tile tile = next;
    const bool more = arguments.find_tile(items.next, next);
    // Calls body(term, steps) for each term, and overlaps it with the lookup of the next term's K range.
    const auto for_each_term = [&](const auto& body) TIGON_INLINE_LAMBDA {
      bool is_empty = true;
#pragma unroll 1
      for (int term = 0; term < terms; ++term) {
        const int steps = steps_of(tile);
        is_empty = is_empty && steps == 0;
        if (term + 1 < terms) arguments.terms[term + 1].set_k_range(tile);
        body(term, steps);
      }
      if (is_empty) consumer.skip_stages(1);
    };
    const int row = tile.m + consumer.first_row();
    const bool is_outside = row / kBox * kBox >= tile.m_end || tile.n >= arguments.width();
    const bool adds_nothing = terms == 1 && steps_of(tile) == 0 && op.accumulate && !has_partial;
    if (__all_sync(kAllLanes, is_outside || adds_nothing)) {
      for_each_term([&](int, int steps) { consumer.skip_stages((steps + kStageSteps - 1) / kStageSteps); });
      continue;
    }
    float acc[kAccumulators];
    if (has_partial) {
      load_partial(arguments, tile, row, acc);
      if (more) prefetch_partial(arguments, next, next.m + consumer.first_row());
    }
    for_each_term([&](int term, int steps) TIGON_INLINE_LAMBDA {
      consumer.mainloop<Bf16Mma<false, false>, false>(steps, has_partial || term > 0, acc, epilogue);
    });
    if (kSupportsPartial && op.scale != nullptr) {
      const float scale = *op.scale;
#pragma unroll
      for (float& sum : acc) sum *= scale;
    }
    consumer.begin_epilogue(epilogue, acc, {tile.n, row, tile.group});
  }
  consumer.finish_epilogue(epilogue);
}

template <bool kGathers, class Epilogue>
__global__ void __launch_bounds__(kGemmThreads, 1) sm90_wgrad(const __grid_constant__ Arguments arguments) {
  run_pipeline<kGathers>(
      [&](Producer<kGathers> producer) { produce(arguments, producer); },
      [&](Consumer consumer) { consume<kGathers>(arguments, consumer, Epilogue{arguments.results}); });
}

struct ClusterLayout {
  bool multicasts_b;
  int64_t clusters_n;
  int64_t count;
};

ClusterLayout cluster_layout_for(const GroupedWgrad& op) {
  const int64_t tiles_m = ceil_div(op.a.cols, kTileM);
  const int64_t tiles_n = ceil_div(op.b.cols, kTileN);
  const ClusterLayout along_m{true, tiles_n, ceil_div(tiles_m, kClusterSize) * tiles_n};
  const ClusterLayout along_n{false, ceil_div(tiles_n, kClusterSize),
                              tiles_m * ceil_div(tiles_n, kClusterSize)};
  // Clusters along M pad an odd number of tiles with an inactive one in each column.
  return op.a_rows != nullptr || tiles_m > 32 || along_m.count <= along_n.count ? along_m : along_n;
}

template <bool kGathers, class Epilogue16Bit, class EpilogueFp32>
void launch_with(std::span<const GroupedWgrad> terms, uint32_t out_box_rows, const Gpu& gpu) {
  const GroupedWgrad& op = terms.front();
  const ClusterLayout cluster_layout = cluster_layout_for(op);
  Arguments arguments{.a = tensor_map(op.a, 1, kBox),
                      .results = {.out = tensor_map(op.out, op.groups.count, out_box_rows),
                                  .width = static_cast<int>(op.b.cols),
                                  .accumulates = op.accumulate},
                      .op = op,
                      .schedule = TileSchedule::dynamic(gpu),
                      .term_count = static_cast<int>(terms.size()),
                      .multicasts_b = cluster_layout.multicasts_b,
                      .clusters_n = static_cast<int>(cluster_layout.clusters_n),
                      .clusters_per_group = static_cast<int>(cluster_layout.count),
                      .band = op.groups.offsets == nullptr ? 8 : 1};
  arguments.op.groups.by_size = terms.back().groups.by_size;
  std::ranges::transform(terms, arguments.terms, [](const GroupedWgrad& term) {
    return Term{tensor_map(term.b, 1, kBox), term.a, term.a_rows, term.groups.offsets};
  });
  launch(
      gpu,
      op.out.dtype == DType::f32 ? sm90_wgrad<kGathers, EpilogueFp32> : sm90_wgrad<kGathers, Epilogue16Bit>,
      arguments.schedule.grid(), arguments);
}

}  // namespace

int64_t sm90_tiles(const GroupedWgrad& op) {
  return ceil_div(op.a.cols, kTileM) * ceil_div(op.b.cols, kTileN);
}

void run_sm90(const SummedWgrad& op, const Gpu& gpu) {
  if (op.terms.front().a_rows != nullptr)
    return launch_with<true, Store, StoreFp32>(op.terms, kWarpRows, gpu);
  if (op.terms.front().b_rows == nullptr)
    return launch_with<false, Store, StoreFp32>(op.terms, kWarpRows, gpu);
  std::vector swapped(op.terms.begin(), op.terms.end());
  for (GroupedWgrad& term : swapped) {
    std::swap(term.a, term.b);
    std::swap(term.a_rows, term.b_rows);
  }
  launch_with<true, StoreTransposed, StoreFp32Transposed>(swapped, kBox, gpu);
}

}  // namespace tigon
