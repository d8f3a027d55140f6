// The grouped bf16 products on Hopper. Groups need align only to the 16 rows that a warp stores.
#include "kernels/matmul/problem.cuh"
#include "kernels/matmul/sm90_pipeline.cuh"

namespace tigon {
namespace {

using namespace sm90;

enum class Sharing { none, a, b };

struct Arguments {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap out;
  Problem problem;
  Sharing sharing;
};

using Walk = TileWalk<kTileM, kTileN>;

template <bool kKLast, int kBoxes>
__device__ void load(const CUtensorMap& map, char (&boxes)[kBoxes][kBoxBytes], TransferBarrier& barrier,
                     int first, int k, int layer, bool shared) {
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const int place = first + box * kBox;
    if (!shared || box % 2 == blockIdx.x % 2)
      load_box(map, barrier, boxes[box], kKLast ? k : place, kKLast ? place : k, layer, shared);
  }
}

template <Form kForm>
__device__ void produce(const Arguments& arguments, Producer& producer) {
  Walk walk(arguments.problem, arguments.sharing == Sharing::b);
  for (Tile tile; walk.next(tile);) {
    for (int k = tile.k; k < tile.k_end; k += kBox) {
      producer.send(sizeof(Stage), [&](Stage& stage, TransferBarrier& barrier) {
        load<kForm != Form::at_b>(arguments.a, stage.a, barrier, tile.m, k, 0,
                                  arguments.sharing == Sharing::a);
        load<kForm == Form::a_bt>(arguments.b, stage.b, barrier, tile.n, k,
                                  kForm == Form::at_b ? 0 : tile.group, arguments.sharing == Sharing::b);
      });
    }
  }
}

__device__ __forceinline__ void load_seed(const Problem& problem, const Tile& tile, int row,
                                          float (&sums)[kSums]) {
  const int lane = WarpTeam::lane();
#pragma unroll
  for (int i = 0; i < kSums; i += 2) {
    const int r = row + lane / 4 + i / 2 % 2 * 8;
    const int c = tile.n + i / 4 * 8 + lane % 4 * 2;
    const auto* seed =
        reinterpret_cast<const float2*>(problem.seed.at<float>(first_out_row(problem, tile) + r, c));
    const float2 pair = r < tile.m_end && c < problem.n ? __ldcs(seed) : float2{};
    sums[i] = pair.x;
    sums[i + 1] = pair.y;
  }
}

// Starts this warp's strip of a tile's seed on its way to L2.
__device__ void prefetch_seed(const Problem& problem, const Tile& tile, int row) {
  const int r = row + WarpTeam::lane();
  if (WarpTeam::lane() >= kWarpRows || r >= tile.m_end) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   problem.seed.at<float>(first_out_row(problem, tile) + r, tile.n)),
               "r"(smaller(kTileN, problem.n - tile.n) * 4));
}

template <class Out>
__device__ __forceinline__ void store(const Arguments& arguments, Consumer& consumer, int row, int col,
                                      int layer, const float (&sums)[kSums]) {
  constexpr int kCols = kBoxRowBytes / sizeof(Out);
  const int lane = WarpTeam::lane();
#pragma unroll
  for (int c = 0; c < kTileN; c += kCols) {
    const float* s = sums + c / 2;
    if constexpr (sizeof(Out) == 2) {
      uint32_t pairs[kCols / 4];
      sm90::narrow(s, pairs);
      consumer.send(arguments.out, col + c, row, layer, arguments.problem.accumulate, pairs);
    } else {
      consumer.send(arguments.out, col + c, row, layer, arguments.problem.accumulate, [&](char* box) {
#pragma unroll
        for (int i = 0; i < kCols / 4; ++i) {
          *reinterpret_cast<float2*>(swizzled(box, lane / 4 + i % 2 * 8, (i / 2 * 8 + lane % 4 * 2) * 4)) = {
              s[2 * i], s[2 * i + 1]};
        }
      });
    }
  }
}

template <Form kForm, class Out>
__device__ __forceinline__ void consume(const Arguments& arguments, Consumer& consumer) {
  constexpr bool kOuter = kForm == Form::at_b;
  const Problem& problem = arguments.problem;
  Walk walk(problem, arguments.sharing == Sharing::b);
  Tile tile;
  for (bool more = walk.next(tile); more;) {
    const Tile now = tile;
    const int row = now.m + consumer.first_row();
    more = walk.next(tile);
    float sums[kSums] = {};
    if (kOuter && problem.seed.present()) {
      load_seed(problem, now, row, sums);
      if (more) prefetch_seed(problem, tile, tile.m + consumer.first_row());
    }

    // Rows past a group's end belong to the next group, so an outer product must stop short of them.
    // Elsewhere the copy engine has filled the rest of the box with zeros.
    const int steps = kOuter ? (now.k_end - now.k + kStep - 1) / kStep : round_up(now.k_end, kBox) / kStep;
    consumer.multiply<!kOuter, kForm == Form::a_bt, !kOuter>(steps, sums);

    if (row >= now.m_end || (steps == 0 && problem.accumulate && !problem.seed.present())) continue;
    if (kOuter && problem.scale != nullptr) {
      const float scale = *problem.scale;
#pragma unroll
      for (float& sum : sums) sum *= scale;
    }
    store<Out>(arguments, consumer, row, now.n, kOuter ? now.group : 0, sums);
  }
}

template <Form kForm, class Out>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_product(const __grid_constant__ Arguments arguments) {
  run_pipeline(
      arguments.sharing == Sharing::none ? 1 : 2,
      [&](Producer producer) { produce<kForm>(arguments, producer); },
      [&](Consumer consumer) { consume<kForm, Out>(arguments, consumer); });
}

Sharing sharing_for(const Problem& problem) {
  const int64_t down = ceil_div(problem.m, kTileM);
  // An odd count costs an idle tile in each column.
  if (problem.form == Form::at_b && (down % 2 == 0 || down > 32)) return Sharing::b;
  return ceil_div(problem.n, kTileN) % 2 == 0 ? Sharing::a : Sharing::none;
}

}  // namespace

int64_t sm90_tiles(const Problem& problem) {
  return ceil_div(problem.m, kTileM) * ceil_div(problem.n, kTileN);
}

void run_sm90(const Problem& problem, const Gpu& gpu) {
  const bool outer = problem.form == Form::at_b;
  const Arguments arguments{.a = tensor_map(problem.a, 1, kBox),
                            .b = tensor_map(problem.b, outer ? 1 : problem.groups, kBox),
                            .out = tensor_map(problem.out, outer ? problem.groups : 1, kWarpRows),
                            .problem = problem,
                            .sharing = sharing_for(problem)};
  auto kernel =
      problem.form == Form::a_bt ? sm90_product<Form::a_bt, BFloat16> : sm90_product<Form::a_b, BFloat16>;
  if (outer)
    kernel = problem.out.dtype == DType::f32 ? sm90_product<Form::at_b, float>
                                             : sm90_product<Form::at_b, BFloat16>;
  launch(gpu, kernel, pipeline_grid(gpu, arguments.sharing == Sharing::none ? 1 : 2), arguments);
}

}  // namespace tigon
