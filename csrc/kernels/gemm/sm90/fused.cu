// Hopper's dense GEMM with fused epilogues. The two blocks of a cluster are adjacent in M, and share the
// weights through TMA multicast.
#include <climits>

#include "core/access.h"
#include "core/kernel_table.h"
#include "kernels/gemm/fused.h"
#include "kernels/gemm/sm90/attention_epilogues.cuh"

namespace tigon {
namespace {

using namespace sm90;

// Tiles are rasterized down a band of this many tiles in M and then along N, to reuse both operands in L2.
constexpr int kBandTiles = 16;

struct Arguments {
  CUtensorMap a;
  CUtensorMap weights[kMaxFusedSegments];
  CUtensorMap lora_activations;
  CUtensorMap lora_factor;
  FusedResults results;
  const BFloat16* biases[kMaxFusedSegments];
  int segment_starts[kMaxFusedSegments];  // each segment's first row of W, or INT_MAX if it is unused
  int rows;
  int stages;
  int lora_stages;
  int tiles_m;
  int tiles_n;
  bool has_biases;

  __device__ int segment_of(int row) const { return (row >= segment_starts[1]) + (row >= segment_starts[2]); }
};

struct TileOrigin {
  int m;
  int n;
};

template <bool kBackward, Activation kKind>
using EpilogueFor = std::conditional_t<
    kKind == Activation::none, StoreWithResidual,
    std::conditional_t<kBackward, ActivationGradEpilogue<kKind>, ActivationEpilogue<kKind>>>;

template <bool kBackward, Activation kKind, class Epilogue>
struct FusedKernel {
  static constexpr bool kInterleaved = !kBackward && is_gated(kKind);
  static constexpr int kTileWidth = kInterleaved ? kTileN / 2 : kTileN;

  const Arguments& arguments;

  template <class Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) const {
    const int per_band = kBandTiles * arguments.tiles_n;
    for (int index = blockIdx.x; index < arguments.tiles_m * arguments.tiles_n; index += gridDim.x) {
      const int band_start = index / per_band * kBandTiles;
      const int height = smaller(kBandTiles, arguments.tiles_m - band_start);
      const int in_band = index % per_band;
      body(TileOrigin{(band_start + in_band % height) * kTileM, in_band / height * kTileWidth});
    }
  }

  template <bool kLora>
  __device__ void load_stage(Producer<false>& producer, TileOrigin tile, int k) const {
    const int boxes = boxes_within(arguments.results.width - tile.n, kTileWidth) * (kTileN / kTileWidth);
    const int strips = boxes_within(arguments.rows - tile.m, kTileM);
    producer.issue_loads((strips + boxes) * kBoxBytes, [&](Stage& stage, TransactionBarrier& barrier) {
      const CUtensorMap& a = kLora ? arguments.lora_activations : arguments.a;
      if (strips > 0) load_box(a, barrier, stage.a[0], k, tile.m, 0);
      if (strips > 1) load_box(a, barrier, stage.a[1], k, tile.m + kBox, 0);
#pragma unroll
      for (int i = 0; i < kChunks / kClusterSize; ++i) {
        const int box = i * kClusterSize + blockIdx.x % kClusterSize;
        if (box >= boxes) break;
        const int n = tile.n + (kInterleaved ? i * kBox + box % 2 * arguments.results.width : box * kBox);
        const int row = kBackward ? k : n;
        const int segment = kLora ? 0 : arguments.segment_of(row);
        load_box(kLora ? arguments.lora_factor : arguments.weights[segment], barrier, stage.b[box],
                 kBackward ? n : k, row - arguments.segment_starts[segment], 0, true);
      }
    });
  }

  __device__ void produce(Producer<false>& producer) const {
    for_each_tile([&](TileOrigin tile) {
      for (int index = 0; index < arguments.stages; ++index) load_stage<false>(producer, tile, index * kBox);
      for (int index = 0; index < arguments.lora_stages; ++index)
        load_stage<true>(producer, tile, index * kBox);
    });
  }

  // Initializes the accumulators with the biases.
  __device__ __forceinline__ void load_biases(int n, float (&acc)[kAccumulators]) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int col = n + (kInterleaved ? chunk / 2 : chunk) * kBox;
      const int segment = kInterleaved ? chunk % 2 : arguments.segment_of(col);
      const int end = arguments.biases[segment] != nullptr ? arguments.results.width : 0;
      const BFloat16* biases =
          arguments.biases[segment] - (kInterleaved ? 0 : arguments.segment_starts[segment]);
#pragma unroll
      for (int group = 0; group < kBox / 8; ++group) {
        const int at = col + group * 8 + WarpTeam::lane() % 4 * 2;
        const uint32_t pair = at < end ? *reinterpret_cast<const uint32_t*>(biases + at) : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) acc[chunk * kBox / 2 + group * 4 + i] = sm90::widen(&pair, i % 2);
      }
    }
  }

  __device__ __forceinline__ void consume(Consumer& consumer) const {
    const int stages = arguments.stages + arguments.lora_stages;
    const bool has_biases = !kBackward && arguments.has_biases;
    Epilogue epilogue{arguments.results};
    for_each_tile([&](TileOrigin tile) TIGON_INLINE_LAMBDA {
      const int row = tile.m + consumer.first_row();
      if (row / kBox * kBox >= arguments.rows) return consumer.skip_stages(stages);
      float acc[kAccumulators];
      if (has_biases) load_biases(tile.n, acc);
      consumer.mainloop<Bf16Mma<true, !kBackward>, true>(stages * kStageSteps, has_biases, acc, epilogue);
      consumer.begin_epilogue(epilogue, acc, {tile.n, row < arguments.rows ? row : kNoRow});
    });
    consumer.finish_epilogue(epilogue);
  }
};

template <bool kBackward, Activation kKind, class Epilogue = EpilogueFor<kBackward, kKind>>
__global__ void __launch_bounds__(kGemmThreads, 1) sm90_fused(const __grid_constant__ Arguments arguments) {
  const FusedKernel<kBackward, kKind, Epilogue> fused{arguments};
  run_pipeline<false>([&](Producer<false> producer) { fused.produce(producer); },
                      [&](Consumer consumer) TIGON_INLINE_LAMBDA { fused.consume(consumer); });
}

template <bool kBackward>
auto kernel_for(Activation kind) {
  if (kind == Activation::none) return sm90_fused<kBackward, Activation::none>;
  return kind == Activation::swiglu ? sm90_fused<kBackward, Activation::swiglu>
                                    : sm90_fused<kBackward, Activation::gelu_tanh>;
}

auto kernel_for(const FusedGemm& op) {
  if (op.attention.preprocesses()) return sm90_fused<true, Activation::none, PreprocessEpilogue>;
  if (op.attention.rotates()) {
    return op.attention.rotate.rotation.head_dim == 64
               ? sm90_fused<false, Activation::none, RotaryEpilogue<64>>
               : sm90_fused<false, Activation::none, RotaryEpilogue<128>>;
  }
  return op.backward ? kernel_for<true>(op.activation) : kernel_for<false>(op.activation);
}

int64_t width_of(const FusedGemm& op) {
  if (op.backward) return op.weights[0].cols;
  return op.activation == Activation::none ? op.out.cols : op.activated.cols;
}

int64_t tiles_m(const FusedGemm& op) { return round_up(ceil_div(op.a.rows, kTileM), kClusterSize); }

int64_t tile_width(const FusedGemm& op) {
  return !op.backward && is_gated(op.activation) ? kTileN / 2 : kTileN;
}

bool is_supported(const FusedGemm& op) {
  using enum Activation;
  const auto is_aligned_bf16 = [](std::initializer_list<Matrix> operands) {
    return all_bf16(operands) && all_aligned(operands, 8);
  };
  bool supported = (op.activation == none || op.activation == swiglu || op.activation == gelu_tanh) &&
                   op.a.rows > 0 && op.a.rows < INT_MAX / 2 && op.adapters.empty() &&
                   is_aligned_bf16({op.a, op.aux, op.out, op.activated, op.lora.activations, op.lora.factor});
  for (int i = 0; i < op.segments; ++i) {
    supported = supported && is_aligned_bf16({op.weights[i], op.biases[i]}) &&
                (op.segments == 1 || op.weights[i].rows % kBox == 0);
  }
  if (op.activation != swiglu) return supported;
  return supported && width_of(op) % kBox == 0 &&
         (op.backward || (op.segments == 2 && op.weights[0].rows == op.weights[1].rows));
}

}  // namespace

bool is_worth_fusing(const FusedGemm& op, const Gpu& gpu) {
  if (!runs_sm90(Operator::dense_gemm, gpu) || !is_supported(op) || !supports_attention_pass(op))
    return false;
  // torch chooses among many tile shapes to avoid wave quantization, but this kernel has only one.
  const int64_t tiles = tiles_m(op) * ceil_div(width_of(op), tile_width(op));
  const double wave_efficiency =
      static_cast<double>(op.a.rows * width_of(op)) /
      static_cast<double>(round_up(tiles, gpu.multiprocessors) * kTileM * tile_width(op));
  return wave_efficiency >= (op.activation == Activation::none && !op.lora.activations.present() &&
                                     !op.attention.rotates() && !op.attention.preprocesses()
                                 ? 0.9
                                 : 0.75);
}

void run(const FusedGemm& op, const Gpu& gpu) {
  Arguments arguments{.a = tensor_map(op.a, 1, kBox),
                      .results = FusedResults::of(op, width_of(op)),
                      .segment_starts = {0, INT_MAX, INT_MAX},
                      .rows = static_cast<int>(op.a.rows),
                      .stages = static_cast<int>(ceil_div(op.a.cols, kBox)),
                      .lora_stages = static_cast<int>(ceil_div(op.lora.activations.cols, kBox)),
                      .tiles_m = static_cast<int>(tiles_m(op)),
                      .tiles_n = static_cast<int>(ceil_div(width_of(op), tile_width(op)))};
  for (int i = 0; i < op.segments; ++i) {
    arguments.weights[i] = tensor_map(op.weights[i], 1, kBox);
    arguments.biases[i] = static_cast<const BFloat16*>(op.biases[i].data);
    arguments.has_biases = arguments.has_biases || op.biases[i].present();
    if (i > 0)
      arguments.segment_starts[i] =
          arguments.segment_starts[i - 1] + static_cast<int>(op.weights[i - 1].rows);
  }
  if (arguments.lora_stages > 0) {
    arguments.lora_activations = tensor_map(op.lora.activations, 1, kBox);
    arguments.lora_factor = tensor_map(op.lora.factor, 1, kBox);
  }
  launch(gpu, kernel_for(op), pipeline_grid(gpu), arguments);
}

}  // namespace tigon
