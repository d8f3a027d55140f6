// Hopper's dense GEMM with fused epilogues. Where the two blocks of a cluster have the same columns, they
// share the weights through TMA multicast.
#include <climits>

#include "core/access.h"
#include "core/kernel_table.h"
#include "kernels/dropout/mask.h"
#include "kernels/gemm/fused.h"
#include "kernels/gemm/sm90/attention_epilogues.cuh"
#include "kernels/gemm/sm90/dense_tiling.cuh"
#include "kernels/gemm/sm90/tile_scheduler.cuh"

namespace tigon {
namespace {

using namespace sm90;

// LoRA extends the K dimension by a few short stages, which follow the weights' stages.
//
// The forward pass has one term, and a factor for each segment. Loaded at an offset of -first_rank, a factor
// is padded with zeros by TMA, which lays the factors out block-diagonally. The backward pass has a term and
// a factor for each adapter, because each has its own dropout mask.
struct LoraOperands {
  CUtensorMap activations;
  CUtensorMap factors[kMaxFusedSegments];
  int first_ranks[kMaxFusedSegments];  // each factor's first column of the activations
  int terms;
  int ranks[kMaxFusedSegments];  // each term's
  int stages;                    // of all terms
  int steps;                     // the K steps to run in each stage: 1, 2 or 4
  bool is_masked;
  float dropouts[kMaxFusedSegments];
  const int32_t* seeds[kMaxFusedSegments];
};

struct Arguments {
  CUtensorMap a;
  CUtensorMap weights[kMaxFusedSegments];
  LoraOperands lora;
  FusedResults results;
  DenseTiling tiling;
  TileSchedule schedule;
  const BFloat16* biases[kMaxFusedSegments];
  int segment_starts[kMaxFusedSegments];  // each segment's first row of W, or INT_MAX if it is unused
  int segment_rows[kMaxFusedSegments];
  int segments;
  int rows;
  int stages;
  bool has_biases;

  __device__ int segment_of(int row) const { return (row >= segment_starts[1]) + (row >= segment_starts[2]); }
};

// Where a box of B comes from.
struct BoxSource {
  const CUtensorMap* map;
  int col;
  int row;
};

template <bool kBackward, Activation kKind>
using EpilogueFor = std::conditional_t<
    kKind == Activation::none, StoreWithResidual,
    std::conditional_t<kBackward, ActivationGradEpilogue<kKind>, ActivationEpilogue<kKind>>>;

template <bool kBackward, Activation kKind, class Epilogue>
struct FusedKernel {
  // A gated forward tile interleaves boxes of gate and up.
  static constexpr int kParts = !kBackward && is_gated(kKind) ? 2 : 1;

  const Arguments& arguments;

  // Returns the first of the GEMM's columns in one of a tile's boxes.
  __device__ int column_of(const DenseTile& tile, int box) const {
    return (tile.first_box + box) / kParts * kBox + box % kParts * arguments.results.width;
  }

  // Fills the stages that span `depth` in K, from column `first` of `a` on. source(column) says where a box
  // of B begins. One thread has under a stage's time for each, so the loop does little but issue the loads.
  template <class Source, class AfterStage>
  __device__ __forceinline__ void load_stages(Producer<false>& producer, const DenseTile& tile,
                                              bool multicasts, const CUtensorMap& a, int first, int depth,
                                              const Source& source, const AfterStage& after_stage) const {
    const int strips = boxes_within(arguments.rows - tile.m, kTileM);
    const int block = blockIdx.x % kClusterSize;
    const BoxSource shares[] = {source(column_of(tile, block)),
                                source(column_of(tile, block + kClusterSize))};
#pragma unroll 1
    for (int k = 0; k < depth; k += kBox) {
      producer.issue_loads((strips + tile.boxes) * kBoxBytes, [&](Stage& stage, TransactionBarrier& barrier) {
        const auto load_b = [&](int box, const BoxSource& from, bool multicast) {
          if (box >= tile.boxes) return;
          load_box(*from.map, barrier, stage.b[box], from.col + (kBackward ? 0 : k),
                   from.row + (kBackward ? k : 0), 0, multicast);
        };
        if (multicasts) {
          load_b(block, shares[0], true);
          load_b(block + kClusterSize, shares[1], true);
        } else {
#pragma unroll 1
          for (int box = 0; box < tile.boxes; ++box) load_b(box, source(column_of(tile, box)), false);
        }
        if (strips > 0) load_box(a, barrier, stage.a[0], first + k, tile.m, 0);
        if (strips > 1) load_box(a, barrier, stage.a[1], first + k, tile.m + kBox, 0);
      });
      after_stage();
    }
  }

  __device__ __forceinline__ void produce(Producer<false>& producer) const {
    DynamicTileScheduler scheduler(arguments.schedule, /*is_leader=*/true);
    const LoraOperands& lora = arguments.lora;
    const int items = arguments.tiling.items();
    const int block = blockIdx.x % kClusterSize;
    scheduler.claim();
    for (int item; (item = scheduler.take_claimed()) < items;) {
      const DenseTile tile = arguments.tiling.tile(item, block);
      const bool multicasts = arguments.tiling.tile(item, block ^ 1).first_box == tile.first_box;
      producer.publish_tile_info(tile);
      // The next item is claimed a few stages early, which hides the atomic's latency.
      int until_claim = max(1, arguments.stages + lora.stages - kStages);
      const auto after_stage = [&] {
        if (--until_claim == 0) scheduler.claim();
      };
      if constexpr (kBackward) {
#pragma unroll 1
        for (int i = 0; i < arguments.segments + lora.terms; ++i) {
          const int term = i - arguments.segments;
          const CUtensorMap* b = term < 0 ? arguments.weights + i : lora.factors + term;
          load_stages(
              producer, tile, multicasts, term < 0 ? arguments.a : lora.activations,
              term < 0 ? arguments.segment_starts[i] : lora.first_ranks[term],
              term < 0 ? arguments.segment_rows[i] : lora.ranks[term],
              [&](int n) {
                return BoxSource{b, n, 0};
              },
              after_stage);
        }
      } else {
#pragma unroll 1
        for (int is_lora = 0; is_lora <= lora.terms; ++is_lora) {
          load_stages(
              producer, tile, multicasts, is_lora ? lora.activations : arguments.a, 0,
              is_lora ? lora.ranks[0] : arguments.stages * kBox,
              [&](int n) {
                const int segment = arguments.segment_of(n);
                return BoxSource{(is_lora ? lora.factors : arguments.weights) + segment,
                                 is_lora ? -lora.first_ranks[segment] : 0,
                                 n - arguments.segment_starts[segment]};
              },
              after_stage);
        }
      }
    }
    producer.publish_end();
    scheduler.finish();
  }

  // Each lane loads one pair of each box's biases. They are not needed until the main loop has ended.
  __device__ __forceinline__ void load_biases(const DenseTile& tile, uint32_t (&pairs)[kWideBoxes]) const {
#pragma unroll
    for (int box = 0; box < kWideBoxes; ++box) {
      const int col = column_of(tile, box) + 2 * WarpTeam::lane();
      const int segment = arguments.segment_of(col);
      const BFloat16* biases = arguments.biases[segment];
      if (biases != nullptr && box < tile.boxes && col < kParts * arguments.results.width)
        pairs[box] = *reinterpret_cast<const uint32_t*>(biases + col - arguments.segment_starts[segment]);
    }
  }

  static __device__ __forceinline__ void add_biases(const uint32_t (&pairs)[kWideBoxes],
                                                    float (&acc)[kAccumulators]) {
    // No MMA is in flight here, but without this wait ptxas cannot prove that, and serializes the MMAs.
    cute::warpgroup_wait<0>();
    fence_registers(acc);
#pragma unroll
    for (int group = 0; group < kTileN / 8; ++group) {
      const uint32_t pair = __shfl_sync(kAllLanes, pairs[group / 8], group % 8 * 4 + WarpTeam::lane() % 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[group * 4 + i] += sm90::widen(&pair, i % 2);
    }
    fence_registers(acc);
  }

  // Adds the elements of a LoRA term that dropout kept. `row` is the warp's first.
  __device__ __forceinline__ void add_masked_term(Consumer& consumer, int term, int row, int first_col,
                                                  float (&acc)[kAccumulators]) const {
    const LoraOperands& lora = arguments.lora;
    const int lane = WarpTeam::lane();
    const DropoutMask mask(lora.dropouts[term]);
    const int32_t seed = lora.dropouts[term] > 0 ? *lora.seeds[term] : 0;
    const uint32_t row_keys[] = {DropoutMask::row_key(seed, row + lane / 4),
                                 DropoutMask::row_key(seed, row + lane / 4 + 8)};
    cute::warpgroup_wait<0>();  // as in add_biases
    fence_registers(acc);
    const auto add_stage = [&](const Stage& stage, int strip) TIGON_INLINE_LAMBDA {
      int col = first_col + lane % 4 * 2;
      asm volatile("" : "+r"(col));  // The columns' keys would not fit in registers if they left the loop.
#pragma unroll
      for (int box = 0; box < kWideBoxes; ++box) {
        // Without a branch between the boxes, ptxas serializes the main loop's MMAs.
        if (first_col + box * kBox >= arguments.results.width) break;
        float product[kBox / 2];
        issue_steps(Bf16Mma<true, false, 1>{box}, stage, strip, false, product);
        cute::warpgroup_wait<0>();
        fence_registers(product);
#pragma unroll
        for (int i = 0; i < kBox / 2; ++i) {
          if (mask.keeps(row_keys[i / 2 % 2], DropoutMask::column_key(col + box * kBox + i / 4 * 8 + i % 2)))
            acc[box * kBox / 2 + i] += product[i];
        }
      }
    };
#pragma unroll 1
    for (int k = 0; k < lora.ranks[term]; k += kBox) consumer.consume_stage(add_stage);
    fence_registers(acc);
  }

  __device__ __forceinline__ void consume(Consumer& consumer) const {
    const LoraOperands& lora = arguments.lora;
    const bool has_biases = !kBackward && arguments.has_biases;
    const bool is_masked = kBackward && lora.is_masked;
    const int stages = arguments.stages + (is_masked ? 0 : lora.stages);
    __builtin_assume(stages > 1 && stages < INT_MAX / kStageSteps);
    Epilogue epilogue{arguments.results};
    for (DenseTile tile; consumer.read_tile_info(tile);) {
      // ptxas keeps what a shuffle has broadcast in uniform registers.
      for (int* field : {&tile.m, &tile.first_box, &tile.boxes}) *field = __shfl_sync(kAllLanes, *field, 0);
      const int row = tile.m + consumer.first_row();
      if (row / kBox * kBox >= arguments.rows) {
        consumer.skip_stages(arguments.stages + lora.stages);
        continue;
      }
      uint32_t biases[kWideBoxes] = {};
      if (has_biases) load_biases(tile, biases);
      float acc[kAccumulators];
      DenseMma<!kBackward> mma{tile.boxes, arguments.stages, lora.steps};
      consumer.mainloop<decltype(mma), true>(stages * kStageSteps, false, acc, epilogue, mma);
#pragma unroll 1
      for (int term = 0; is_masked && term < lora.terms; ++term)
        add_masked_term(consumer, term, row, column_of(tile, 0), acc);
      if (has_biases) add_biases(biases, acc);
      consumer.begin_epilogue(epilogue, acc,
                              {.col = column_of(tile, 0),
                               .row = row < arguments.rows ? row : kNoRow,
                               .chunks = tile.boxes / kParts});
    }
    consumer.finish_epilogue(epilogue);
  }
};

template <bool kBackward, Activation kKind, class Epilogue = EpilogueFor<kBackward, kKind>>
__global__ void __launch_bounds__(kGemmThreads, 1) sm90_fused(const __grid_constant__ Arguments arguments) {
  if (threadIdx.x == kWarpSize) {
    cute::prefetch_tma_descriptor(&arguments.a);
    cute::prefetch_tma_descriptor(&arguments.weights[0]);
  }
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

DenseTiling tiling_of(const FusedGemm& op, const Gpu& gpu) {
  const int parts = !op.backward && is_gated(op.activation) ? 2 : 1;
  return DenseTiling::fastest(
      static_cast<int>(ceil_div(op.a.rows, kTileM)), static_cast<int>(ceil_div(width_of(op), kBox)) * parts,
      op.attention.rotates() || op.attention.preprocesses() ? 2 : parts, gpu.multiprocessors / kClusterSize);
}

LoraOperands lora_operands(const FusedGemm& op) {
  const Matrix& activations = op.lora.activations;
  if (!activations.present()) return {};
  const int ranks = static_cast<int>(activations.cols);
  LoraOperands lora{.activations = tensor_map(activations, 1, kBox), .terms = 1, .ranks = {ranks}};
  const auto set_factor = [&](int index, const Matrix& factor, int64_t first_rank) {
    lora.factors[index] = tensor_map(factor, 1, kBox);
    lora.first_ranks[index] = static_cast<int>(first_rank);
  };
  if (op.backward && op.lora.factor.present()) {
    set_factor(0, op.lora.factor, 0);
  } else if (op.backward) {
    lora.terms = 0;
    for (const LoraAdapter& adapter : op.adapters) {
      set_factor(lora.terms, adapter.a, adapter.first_rank);
      lora.ranks[lora.terms] = static_cast<int>(adapter.rank());
      lora.dropouts[lora.terms] = adapter.dropout;
      lora.seeds[lora.terms++] = adapter.seed;
    }
  } else {
    for (int64_t i = 0, column = 0; i < op.segments; column += op.weights[i++].rows) {
      const auto adapter = std::ranges::find(op.adapters, column, &LoraAdapter::first_column);
      if (op.lora.factor.present()) {
        set_factor(i, op.lora.factor.block(column, 0, op.weights[i].rows, ranks), 0);
      } else if (adapter != op.adapters.end()) {
        set_factor(i, adapter->b, adapter->first_rank);
      } else {
        set_factor(i, op.adapters[0].b,
                   round_up(ranks, kBox));  // It lies past every stage, so it loads as zeros.
      }
    }
  }
  int deepest = 0;
  for (int term = 0; term < lora.terms; ++term) {
    lora.stages += static_cast<int>(ceil_div(lora.ranks[term], kBox));
    lora.is_masked = lora.is_masked || lora.dropouts[term] > 0;
    deepest = larger(deepest, lora.ranks[term]);
  }
  lora.steps = deepest <= 2 * kWgmmaK ? static_cast<int>(ceil_div(deepest, kWgmmaK)) : kStageSteps;
  return lora;
}

bool is_supported(const FusedGemm& op) {
  using enum Activation;
  const auto is_aligned_bf16 = [](std::initializer_list<Matrix> operands) {
    return all_bf16(operands) && all_aligned(operands, 8);
  };
  bool supported = (op.activation == none || op.activation == swiglu || op.activation == gelu_tanh) &&
                   op.a.cols > kBox && op.a.rows > 0 && op.a.rows < INT_MAX / 2 &&
                   op.adapters.size() <= kMaxFusedSegments &&
                   is_aligned_bf16({op.a, op.aux, op.out, op.activated, op.lora.activations, op.lora.factor});
  for (int i = 0; i < op.segments; ++i) {
    supported = supported && is_aligned_bf16({op.weights[i], op.biases[i]}) &&
                (op.segments == 1 || op.weights[i].rows % kBox == 0);
  }
  for (const LoraAdapter& adapter : op.adapters)
    supported = supported && is_aligned_bf16({adapter.a, adapter.b}) && adapter.first_rank % 8 == 0;
  if (op.activation != swiglu) return supported;
  return supported && width_of(op) % kBox == 0 &&
         (op.backward || (op.segments == 2 && op.weights[0].rows == op.weights[1].rows));
}

}  // namespace

bool is_worth_fusing(const FusedGemm& op, const Gpu& gpu, bool is_host_bound) {
  if (!runs_sm90(Operator::dense_gemm, gpu) || !is_supported(op) || !supports_attention_pass(op))
    return false;
  // Times are in clock cycles, as measured on an H100. torch has small tiles too, so it fills its waves at
  // any size, but it needs a launch for each segment, and passes over the result for what is fused here.
  constexpr float kBoxStageTime = 256.0F;
  constexpr float kLaunchTime = 6000.0F;
  constexpr float kTorchHostTime =
      35000.0F;  // what the host spends on one of torch's GEMMs beyond one of ours
  constexpr float kTorchWaveEfficiency = 0.95F;
  constexpr float kBytesPerCycle = 2000.0F;
  const DenseTiling tiling = tiling_of(op, gpu);
  const float box_time = kBoxStageTime * static_cast<float>(ceil_div(op.a.cols, kBox));
  const float elements = static_cast<float>(op.a.rows * tiling.boxes * kBox);
  const int passes = op.activation != Activation::none                   ? (op.backward ? 4 : 2)
                     : op.aux.present() || op.lora.activations.present() ? 2
                                                                         : 0;
  const float torch_time =
      elements / (kTileM * kBox * gpu.multiprocessors) * box_time / kTorchWaveEfficiency +
      (op.segments + (passes > 0)) * kLaunchTime + passes * elements * sizeof(BFloat16) / kBytesPerCycle;
  const float host_time = is_host_bound ? op.segments * kTorchHostTime : 0.0F;
  return tiling.time(gpu.multiprocessors / kClusterSize) * box_time + kLaunchTime <= torch_time + host_time;
}

void run(const FusedGemm& op, const Gpu& gpu) {
  Arguments arguments{.a = tensor_map(op.a, 1, kBox),
                      .lora = lora_operands(op),
                      .results = FusedResults::of(op, width_of(op)),
                      .tiling = tiling_of(op, gpu),
                      .segment_starts = {0, INT_MAX, INT_MAX},
                      .segments = op.segments,
                      .rows = static_cast<int>(op.a.rows),
                      .stages = static_cast<int>(ceil_div(op.a.cols, kBox))};
  for (int i = 0; i < op.segments; ++i) {
    arguments.weights[i] = tensor_map(op.weights[i], 1, kBox);
    arguments.segment_rows[i] = static_cast<int>(op.weights[i].rows);
    arguments.biases[i] = static_cast<const BFloat16*>(op.biases[i].data);
    arguments.has_biases = arguments.has_biases || op.biases[i].present();
    if (i > 0) arguments.segment_starts[i] = arguments.segment_starts[i - 1] + arguments.segment_rows[i - 1];
  }
  // A single wave has nothing to balance.
  const bool is_one_wave = arguments.tiling.items() <= gpu.multiprocessors / kClusterSize;
  arguments.schedule = is_one_wave ? TileSchedule::round_robin(gpu) : TileSchedule::dynamic(gpu);
  launch(gpu, kernel_for(op), arguments.schedule.grid(), arguments);
}

}  // namespace tigon
