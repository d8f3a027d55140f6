// The two blocks of a pair are neighbours in M, and share the weights.
#include <climits>

#include "core/access.h"
#include "core/kernel_table.h"
#include "kernels/gemm/fused.h"
#include "kernels/gemm/sm90/epilogues.cuh"

namespace tigon {
namespace {

using namespace sm90;

// Tiles run down a band of rows and then across, to share both operands in L2.
constexpr int kBandTiles = 16;

struct Arguments {
  CUtensorMap a;
  CUtensorMap weights[kMaxFusedSegments];
  CUtensorMap thin;
  CUtensorMap factor;
  Results results;
  const BFloat16* biases[kMaxFusedSegments];
  int starts[kMaxFusedSegments];  // each segment's first row of W; past the end for those unused
  int rows;
  int stages;
  int extra_stages;
  int tiles_down;
  int tiles_across;
  bool has_biases;

  __device__ int segment_of(int row) const { return (row >= starts[1]) + (row >= starts[2]); }
};

struct Place {
  int m;
  int n;
};

template <bool kBackward, Activation kKind>
struct Fused {
  static constexpr bool kInterleaved = !kBackward && is_gated(kKind);
  static constexpr int kTileWidth = kInterleaved ? kTileN / 2 : kTileN;
  using Epilogue = std::conditional_t<kKind == Activation::none, StoreSum,
                                      std::conditional_t<kBackward, Differentiate<kKind>, Activate<kKind>>>;

  const Arguments& arguments;

  template <class Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) const {
    const int per_band = kBandTiles * arguments.tiles_across;
    for (int index = blockIdx.x; index < arguments.tiles_down * arguments.tiles_across; index += gridDim.x) {
      const int top = index / per_band * kBandTiles;
      const int height = smaller(kBandTiles, arguments.tiles_down - top);
      const int place = index % per_band;
      body(Place{(top + place % height) * kTileM, place / height * kTileWidth});
    }
  }

  template <bool kExtra>
  __device__ void send_stage(Producer<false>& producer, Place tile, int k) const {
    const int boxes = boxes_within(arguments.results.width - tile.n, kTileWidth) * (kTileN / kTileWidth);
    const int strips = boxes_within(arguments.rows - tile.m, kTileM);
    producer.send((strips + boxes) * kBoxBytes, [&](Stage& stage, TransferBarrier& barrier) {
      const CUtensorMap& a = kExtra ? arguments.thin : arguments.a;
      if (strips > 0) load_box(a, barrier, stage.a[0], k, tile.m, 0);
      if (strips > 1) load_box(a, barrier, stage.a[1], k, tile.m + kBox, 0);
#pragma unroll
      for (int pair = 0; pair < kChunks / kPairBlocks; ++pair) {
        const int box = pair * kPairBlocks + blockIdx.x % kPairBlocks;
        if (box >= boxes) break;
        const int place =
            tile.n + (kInterleaved ? pair * kBox + box % 2 * arguments.results.width : box * kBox);
        const int row = kBackward ? k : place;
        const int segment = kExtra ? 0 : arguments.segment_of(row);
        load_box(kExtra ? arguments.factor : arguments.weights[segment], barrier, stage.b[box],
                 kBackward ? place : k, row - arguments.starts[segment], 0, true);
      }
    });
  }

  __device__ void produce(Producer<false>& producer) const {
    for_each_tile([&](Place tile) {
      for (int index = 0; index < arguments.stages; ++index) send_stage<false>(producer, tile, index * kBox);
      for (int index = 0; index < arguments.extra_stages; ++index)
        send_stage<true>(producer, tile, index * kBox);
    });
  }

  // The biases are where the sums start.
  __device__ __forceinline__ void load_biases(int n, float (&sums)[kSums]) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int col = n + (kInterleaved ? chunk / 2 : chunk) * kBox;
      const int segment = kInterleaved ? chunk % 2 : arguments.segment_of(col);
      const int end = arguments.biases[segment] != nullptr ? arguments.results.width : 0;
      const BFloat16* biases = arguments.biases[segment] - (kInterleaved ? 0 : arguments.starts[segment]);
#pragma unroll
      for (int group = 0; group < kBox / 8; ++group) {
        const int at = col + group * 8 + WarpTeam::lane() % 4 * 2;
        const uint32_t pair = at < end ? *reinterpret_cast<const uint32_t*>(biases + at) : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[chunk * kBox / 2 + group * 4 + i] = sm90::widen(&pair, i % 2);
      }
    }
  }

  __device__ __forceinline__ void consume(Consumer& consumer) const {
    const int stages = arguments.stages + arguments.extra_stages;
    const bool has_biases = !kBackward && arguments.has_biases;
    Epilogue epilogue{arguments.results};
    for_each_tile([&](Place tile) TIGON_INLINE_LAMBDA {
      const int row = tile.m + consumer.first_row();
      if (row / kBox * kBox >= arguments.rows) return consumer.skip(stages);
      float sums[kSums];
      if (has_biases) load_biases(tile.n, sums);
      consumer.multiply<Bf16Step<true, !kBackward>, true>(stages * kStageSteps, has_biases, sums, epilogue);
      consumer.hold(epilogue, sums, {tile.n, row < arguments.rows ? row : kNoRow});
    });
    consumer.finish(epilogue);
  }
};

template <bool kBackward, Activation kKind>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_fused(const __grid_constant__ Arguments arguments) {
  const Fused<kBackward, kKind> fused{arguments};
  run_pipeline<false>([&](Producer<false> producer) { fused.produce(producer); },
                      [&](Consumer consumer) TIGON_INLINE_LAMBDA { fused.consume(consumer); });
}

template <bool kBackward>
auto kernel_for(Activation kind) {
  if (kind == Activation::none) return sm90_fused<kBackward, Activation::none>;
  return kind == Activation::swiglu ? sm90_fused<kBackward, Activation::swiglu>
                                    : sm90_fused<kBackward, Activation::gelu_tanh>;
}

int64_t width_of(const FusedGemm& op) {
  if (op.backward) return op.weights[0].cols;
  return op.activation == Activation::none ? op.out.cols : op.activated.cols;
}

int64_t tiles_down(const FusedGemm& op) { return round_up(ceil_div(op.a.rows, kTileM), kPairBlocks); }

int64_t tile_width(const FusedGemm& op) {
  return !op.backward && is_gated(op.activation) ? kTileN / 2 : kTileN;
}

bool is_supported(const FusedGemm& op) {
  using enum Activation;
  const auto suits = [](std::initializer_list<Matrix> operands) {
    return all_bf16(operands) && all_aligned(operands, 8);
  };
  bool supported = (op.activation == none || op.activation == swiglu || op.activation == gelu_tanh) &&
                   op.a.rows > 0 && op.a.rows < INT_MAX / 2 &&
                   suits({op.a, op.side, op.out, op.activated, op.lora.thin, op.lora.factor});
  for (int i = 0; i < op.segments; ++i) {
    supported = supported && suits({op.weights[i], op.biases[i]}) &&
                (op.segments == 1 || op.weights[i].rows % kBox == 0);
  }
  if (op.activation != swiglu) return supported;
  return supported && width_of(op) % kBox == 0 &&
         (op.backward || (op.segments == 2 && op.weights[0].rows == op.weights[1].rows));
}

}  // namespace

bool is_worth_fusing(const FusedGemm& op, const Gpu& gpu) {
  if (!runs_sm90(Operator::dense_gemm, gpu) || !is_supported(op)) return false;
  // Torch has many tile shapes to fill the GPU with, and this has one.
  const int64_t tiles = tiles_down(op) * ceil_div(width_of(op), tile_width(op));
  const double fill = static_cast<double>(op.a.rows * width_of(op)) /
                      static_cast<double>(round_up(tiles, gpu.multiprocessors) * kTileM * tile_width(op));
  return fill >= (op.activation == Activation::none && !op.lora.thin.present() ? 0.9 : 0.75);
}

void run(const FusedGemm& op, const Gpu& gpu) {
  Arguments arguments{.a = tensor_map(op.a, 1, kBox),
                      .results = Results::of(op.out, op.activated, op.side, width_of(op)),
                      .starts = {0, INT_MAX, INT_MAX},
                      .rows = static_cast<int>(op.a.rows),
                      .stages = static_cast<int>(ceil_div(op.a.cols, kBox)),
                      .extra_stages = static_cast<int>(ceil_div(op.lora.thin.cols, kBox)),
                      .tiles_down = static_cast<int>(tiles_down(op)),
                      .tiles_across = static_cast<int>(ceil_div(width_of(op), tile_width(op)))};
  for (int i = 0; i < op.segments; ++i) {
    arguments.weights[i] = tensor_map(op.weights[i], 1, kBox);
    arguments.biases[i] = static_cast<const BFloat16*>(op.biases[i].data);
    arguments.has_biases = arguments.has_biases || op.biases[i].present();
    if (i > 0) arguments.starts[i] = arguments.starts[i - 1] + static_cast<int>(op.weights[i - 1].rows);
  }
  if (arguments.extra_stages > 0) {
    arguments.thin = tensor_map(op.lora.thin, 1, kBox);
    arguments.factor = tensor_map(op.lora.factor, 1, kBox);
  }
  launch(gpu, op.backward ? kernel_for<true>(op.activation) : kernel_for<false>(op.activation),
         pipeline_grid(gpu), arguments);
}

}  // namespace tigon
