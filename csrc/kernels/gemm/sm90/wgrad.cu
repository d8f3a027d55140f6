// Weights' gradients on Hopper. A pair of blocks shares b where it can, since that is the wider operand. Rows
// that are gathered cannot be shared, so if they are b's, the product is made transposed.
#include <vector>

#include "kernels/gemm/problem.cuh"
#include "kernels/gemm/sm90/gather.cuh"
#include "kernels/gemm/sm90/wgrad_epilogues.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Term {
  CUtensorMap b;
  Matrix a;
  const int32_t* a_rows;
  const int32_t* offsets;

  __device__ void bound(Tile& tile) const {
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
  int term_count;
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
    const int group = op.groups.by_size != nullptr ? __ldg(op.groups.by_size + rank) : rank;
    const auto own = [](int pair, bool is_split) {
      return is_split ? pair * kPairBlocks + static_cast<int>(blockIdx.x) % kPairBlocks : pair;
    };
    tile = {.group = group,
            .m = own(index % pairs_per_group / pairs_across, shares_b) * kTileM,
            .m_end = height(),
            .n = own(index % pairs_across, !shares_b) * kTileN};
    terms[0].bound(tile);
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
__device__ __forceinline__ void send(const Arguments& arguments, const Term& term,
                                     Producer<kGathers>& producer, const Tile& tile) {
  const int a_boxes = boxes_within(arguments.height() - tile.m, kTileM);
  const int b_boxes = boxes_within(arguments.width() - tile.n, kTileN);
  if constexpr (kGathers) {
    const auto fetch = [&](int k) { return GatheredRows::fetch(term.a_rows, k, kBox, tile.k_end); };
    // The indices come two stages ahead of the rows.
    for (int k = tile.k, next = fetch(k); k < tile.k_end;) {
      const int fetched = next;
      next = fetch(k + 2 * kBox);
#pragma unroll 1
      for (int box = 0; box < 2 && k < tile.k_end; ++box, k += kBox) {
        const GatheredRows rows(fetched, box);
        producer.send(
            b_boxes * kBoxBytes,
            [&](Stage& stage, TransferBarrier& barrier) {
              load(term.b, stage.b, b_boxes, barrier, tile.n, k, true);
            },
            [&](Stage& stage) {
              rows.load(stage.a[0], term.a, tile.m);
              rows.load(stage.a[1], term.a, tile.m + kBox);
            });
      }
    }
  } else {
    for (int k = tile.k; k < tile.k_end; k += kBox) {
      producer.send((a_boxes + b_boxes) * kBoxBytes, [&](Stage& stage, TransferBarrier& barrier) {
        load(arguments.a, stage.a, a_boxes, barrier, tile.m, k, !arguments.shares_b);
        load(term.b, stage.b, b_boxes, barrier, tile.n, k, arguments.shares_b);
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

// Rows past a group's end belong to the next group, so the steps must stop short of them.
__device__ int steps_of(const Tile& tile) { return (tile.k_end - tile.k + kStep - 1) / kStep; }

template <bool kGathers, class Epilogue>
__device__ __forceinline__ void consume(const Arguments& arguments, Consumer& consumer, Epilogue epilogue) {
  constexpr bool kSeeds = !kGathers;
  const GroupedWgrad& op = arguments.op;
  const int terms = kGathers ? arguments.term_count : 1;
  const bool has_seed = kSeeds && op.seed.present();
  Tile next;
  bool more = arguments.find(0, next);
  for (int round = 1; more; ++round) {
    Tile tile = next;
    more = arguments.find(round, next);
    // Calls body(term, steps), and looks up the next term's rows meanwhile.
    const auto for_each_term = [&](const auto& body) TIGON_INLINE_LAMBDA {
#pragma unroll 1
      for (int term = 0; term < terms; ++term) {
        const int steps = steps_of(tile);
        if (term + 1 < terms) arguments.terms[term + 1].bound(tile);
        body(term, steps);
      }
    };
    const int row = tile.m + consumer.first_row();
    const bool is_outside = row / kBox * kBox >= tile.m_end || tile.n >= arguments.width();
    const bool adds_nothing = terms == 1 && steps_of(tile) == 0 && op.accumulate && !has_seed;
    if (__all_sync(kAllLanes, is_outside || adds_nothing)) {
      for_each_term([&](int, int steps) { consumer.skip((steps + kStageSteps - 1) / kStageSteps); });
      continue;
    }
    float sums[kSums];
    if (has_seed) {
      load_seed(arguments, tile, row, sums);
      if (more) prefetch_seed(arguments, next, next.m + consumer.first_row());
    }
    for_each_term([&](int term, int steps) TIGON_INLINE_LAMBDA {
      consumer.multiply<Bf16Step<false, false>, false>(steps, has_seed || term > 0, sums, epilogue);
    });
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
        for (int round = 0; arguments.find(round, tile); ++round) {
#pragma unroll 1
          for (int term = 0; term < (kGathers ? arguments.term_count : 1); ++term) {
            if (term > 0) arguments.terms[term].bound(tile);
            send(arguments, arguments.terms[term], producer, tile);
          }
        }
      },
      [&](Consumer consumer) { consume<kGathers>(arguments, consumer, Epilogue{arguments.results}); });
}

struct Pairing {
  bool shares_b;
  int64_t across;
  int64_t count;
};

Pairing pairing_for(const GroupedWgrad& op) {
  const int64_t down = ceil_div(op.a.cols, kTileM);
  const int64_t across = ceil_div(op.b.cols, kTileN);
  const Pairing in_m{true, across, ceil_div(down, kPairBlocks) * across};
  const Pairing in_n{false, ceil_div(across, kPairBlocks), down * ceil_div(across, kPairBlocks)};
  // An odd count costs an idle tile in each column.
  return op.a_rows != nullptr || down > 32 || in_m.count <= in_n.count ? in_m : in_n;
}

template <bool kGathers, class Narrow, class Wide>
void launch_with(std::span<const GroupedWgrad> terms, uint32_t out_box_rows, const Gpu& gpu) {
  const GroupedWgrad& op = terms.front();
  const Pairing pairing = pairing_for(op);
  Arguments arguments{.a = tensor_map(op.a, 1, kBox),
                      .results = {.out = tensor_map(op.out, op.groups.count, out_box_rows),
                                  .width = static_cast<int>(op.b.cols),
                                  .accumulates = op.accumulate},
                      .op = op,
                      .term_count = static_cast<int>(terms.size()),
                      .shares_b = pairing.shares_b,
                      .pairs_across = static_cast<int>(pairing.across),
                      .pairs_per_group = static_cast<int>(pairing.count)};
  arguments.op.groups.by_size = terms.back().groups.by_size;
  std::ranges::transform(terms, arguments.terms, [](const GroupedWgrad& term) {
    return Term{tensor_map(term.b, 1, kBox), term.a, term.a_rows, term.groups.offsets};
  });
  launch(
      gpu,
      op.out.dtype == DType::f32 ? sm90_outer_product<kGathers, Wide> : sm90_outer_product<kGathers, Narrow>,
      pipeline_grid(gpu), arguments);
}

}  // namespace

int64_t sm90_tiles(const GroupedWgrad& op) {
  return ceil_div(op.a.cols, kTileM) * ceil_div(op.b.cols, kTileN);
}

void run_sm90(const SummedWgrad& op, const Gpu& gpu) {
  if (op.terms.front().a_rows != nullptr)
    return launch_with<true, Store, StoreWide>(op.terms, kWarpRows, gpu);
  if (op.terms.front().b_rows == nullptr)
    return launch_with<false, Store, StoreWide>(op.terms, kWarpRows, gpu);
  std::vector swapped(op.terms.begin(), op.terms.end());
  for (GroupedWgrad& term : swapped) {
    std::swap(term.a, term.b);
    std::swap(term.a_rows, term.b_rows);
  }
  launch_with<true, StoreTransposed, StoreWideTransposed>(swapped, kBox, gpu);
}

}  // namespace tigon
