// The forward and dgrad GEMMs of a projection or of the experts, in FP8. The loads treat two FP8 values as
// one bf16 element, so this is the pipeline of grouped.cuh with twice the K in each stage.
#include "kernels/gemm/fp8.h"
#include "kernels/gemm/sm90/fp8_columnwise.cuh"
#include "kernels/gemm/sm90/grouped.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Arguments {
  GroupOperands operands;
  Results results;
  const float* a_amaxes;
  const float* weight_amaxes;
  float* amaxes;
};

template <bool kBackward>
struct Fp8Step {
  static __device__ __forceinline__ void run(const Stage& stage, int strip, int step, bool accumulate,
                                             float (&accumulators)[kAccumulators]) {
    const uint64_t b = kBackward ? columnwise_descriptor<kTileN>(stage.b[0], 0, step)
                                 : operand_descriptor<true>(stage.b[0], step);
    issue_wgmma<gmma::MMA_64x256x32_F32E4M3E4M3_SS_TN<>>(operand_descriptor<true>(stage.a[strip], step), b,
                                                         accumulate, accumulators);
  }
};

// Loads the columns of one group's columnwise weight that an output tile needs.
struct ColumnwiseWeightLoader {
  const CUtensorMap& map;
  const GroupTile& tile;

  __device__ uint32_t bytes() const { return sizeof(Stage::b); }
  __device__ __forceinline__ void load(Stage& stage, TransactionBarrier& barrier, int k) const {
    const int col = tile.n_index * kTileN;
    const int fp8_tile = k / kBox * kFp8TilesPerStage;
    if (tile.multicasts())
      return MulticastColumnwiseBox::load_half(map, barrier, stage, col, fp8_tile, tile.group);
#pragma unroll
    for (int offset = 0; offset < kFp8TilesPerStage; offset += kFp8TilesPerStage / kClusterSize) {
      MulticastColumnwiseBox::load<false>(map, barrier, stage.b[0] + offset * kTileN * kFp8TileRows, col,
                                          fp8_tile + offset, tile.group);
    }
  }
};

// Tracks the amaxes of the two rows that a thread stores in the epilogue.
struct AmaxTracker {
  const Arguments& arguments;
  uint32_t magnitudes[2]{};  // bf16 pairs, whose signs are meaningless

  __device__ void observe(int half, uint32_t pair) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(magnitudes[half]) : "r"(pair));
  }

  // Merges this warp's row amaxes into global memory. Magnitudes are ordered like their bits, so integer
  // maxima serve. Rows past the end hold zeros, or NaN if the weights are not finite.
  __device__ __forceinline__ void flush(TileCoord strip) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t amax = max(magnitudes[half] << 16 & 0x7fff0000U, magnitudes[half] & 0x7fff0000U);
      for (int lanes = 1; lanes <= 2; lanes *= 2) amax = max(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
      const int row = strip.row + WarpTeam::lane() / 4 + 8 * half;
      if (WarpTeam::lane() % 4 == 0 && row < arguments.operands.height)
        atomicMax(reinterpret_cast<uint32_t*>(arguments.amaxes) + row, min(amax, 0x7f800000U));
      magnitudes[half] = 0;
    }
  }
};

struct StoreWithAmax : Store {
  AmaxTracker tracker;

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging) {
    if (!has(kPiece)) return;
    Store::run<kPiece>(staging);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      // Past the last column, the LoRA term's accumulators come from stale data in the stage.
      const bool is_inside = at(kPiece).col + pair / 4 * 16 < results.width;
      tracker.observe(pair % 2, is_inside ? pairs[kPiece * kPairs + pair] : 0);
    }
    if (kPiece == kPieces - 1 || !has(kPiece + 1)) tracker.flush(coord);
  }
};

struct NoEpilogue {
  static constexpr int kPieces = 0;
};

template <bool kBackward, class Epilogue>
__device__ __forceinline__ void consume(const Arguments& arguments, Consumer& consumer, Epilogue& epilogue,
                                        int tile_width) {
  const GroupOperands& operands = arguments.operands;
  for (GroupTile tile; consumer.read_tile_info(tile);) {
    const int strip = tile.strip_row(consumer.first_row() / kBox);
    if (__all_sync(kAllLanes, strip >= tile.end)) {
      consumer.skip_stages(operands.stages + operands.lora_stages);
      continue;
    }
    const int row = strip + consumer.first_row() % kBox;
    const auto row_amax = [&](int half) {
      return __ldg(arguments.a_amaxes + min(row + WarpTeam::lane() / 4 + 8 * half, tile.end - 1));
    };
    const float amaxes[] = {row_amax(0), row_amax(1), __ldg(arguments.weight_amaxes + tile.group)};
    float accumulators[kAccumulators];
    consumer.mainloop<Fp8Step<kBackward>, true>(operands.stages * kStageSteps, false, accumulators, epilogue);
    const float scales[] = {scale_of(amaxes[0]) * scale_of(amaxes[2]),
                            scale_of(amaxes[1]) * scale_of(amaxes[2])};
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) accumulators[i] *= scales[i / 2 % 2];
    NoEpilogue none;
    consumer.mainloop<Bf16Mma<true, !kBackward>, true>(operands.lora_stages * kStageSteps, true, accumulators,
                                                       none);
    consumer.begin_epilogue(epilogue, accumulators,
                            {tile.n_index * tile_width, row < tile.end ? row : kNoRow});
  }
  consumer.finish_epilogue(epilogue);
}

template <bool kBackward, bool kGathers, bool kInterleaved, class Epilogue>
__device__ __forceinline__ void mainloop(const Arguments& arguments, Epilogue epilogue) {
  using Pipeline = GroupPipeline<!kBackward, kGathers, kInterleaved>;
  const Pipeline pipeline{arguments.operands};
  const auto consume_tiles = [&](Consumer consumer) TIGON_INLINE_LAMBDA {
    consume<kBackward>(arguments, consumer, epilogue, Pipeline::kTileWidth);
  };
  if constexpr (kBackward) {
    pipeline.template run_with</*kSupportsDense=*/true>(consume_tiles, [&](const GroupTile& tile) {
      return ColumnwiseWeightLoader{arguments.operands.b, tile};
    });
  } else {
    pipeline.template run_with</*kSupportsDense=*/true>(consume_tiles);
  }
}

template <bool kBackward, class Epilogue>
__global__ void __launch_bounds__(kGemmThreads, 1)
    sm90_fp8_gemm(const __grid_constant__ Arguments arguments) {
  mainloop<kBackward, false, false>(arguments, Epilogue{{arguments.results}});
}

template <bool kBackward>
__global__ void __launch_bounds__(kGemmThreads, 1)
    sm90_fp8_gather_gemm(const __grid_constant__ Arguments arguments) {
  if constexpr (kBackward)
    mainloop<true, true, false>(arguments, StoreWithAmax{{{arguments.results}}, {arguments}});
  else
    mainloop<false, true, false>(arguments, Store{{arguments.results}});
}

template <bool kBackward>
__global__ void __launch_bounds__(kGemmThreads, 1)
    sm90_fp8_swiglu(const __grid_constant__ Arguments arguments) {
  using Epilogue =
      std::conditional_t<kBackward, ActivationGradEpilogue<Activation::swiglu, Unscaled, AmaxTracker>,
                         ActivationEpilogue<Activation::swiglu, Unscaled, AmaxTracker>>;
  mainloop<kBackward, false, !kBackward>(arguments, Epilogue{{arguments.results}, {}, {arguments}});
}

bool is_swiglu(const Fp8Gemm& op) { return op.a_rows == nullptr && op.amaxes != nullptr; }

auto kernel_for(const Fp8Gemm& op) {
  if (op.a_rows != nullptr) return op.backward ? sm90_fp8_gather_gemm<true> : sm90_fp8_gather_gemm<false>;
  if (is_swiglu(op)) return op.backward ? sm90_fp8_swiglu<true> : sm90_fp8_swiglu<false>;
  if (op.backward) return sm90_fp8_gemm<true, Store>;
  return op.epilogue_input.present() ? sm90_fp8_gemm<false, StoreWithResidual> : sm90_fp8_gemm<false, Store>;
}

Matrix view_as_bf16(const uint8_t* data, int64_t rows, int64_t cols) {
  return {const_cast<uint8_t*>(data), DType::bf16, rows, cols / 2, cols / 2};
}

}  // namespace

void run(const Fp8Gemm& op, const Gpu& gpu) {
  const bool is_interleaved = is_swiglu(op) && !op.backward;
  const Matrix& result = is_interleaved ? op.activated : op.out;
  if (result.rows == 0) return;
  const int64_t width = is_swiglu(op) && op.backward ? result.cols / 2 : result.cols;
  const int64_t weight_rows = op.groups.count * (is_interleaved ? 2 * width : width);
  const GroupedGemm gemm{.a = view_as_bf16(op.a, op.a_count, op.k),
                         .a_rows = op.a_rows,
                         .b = view_as_bf16(op.weights, weight_rows, op.k),
                         .groups = op.groups,
                         .lora = op.lora,
                         .out = result};
  Arguments arguments{.operands = GroupOperands::of(gemm, gpu, width, is_interleaved ? kTileN / 2 : kTileN),
                      .results = Results::of(op.out, op.activated, op.epilogue_input, width),
                      .a_amaxes = op.a_amaxes,
                      .weight_amaxes = op.weight_amaxes,
                      .amaxes = op.amaxes};
  if (op.backward)
    arguments.operands.b =
        MulticastColumnwiseBox::map(op.weights, op.k / kFp8TileRows, width, op.groups.count);
  launch(gpu, kernel_for(op), arguments.operands.schedule.grid(), arguments);
}

}  // namespace tigon
