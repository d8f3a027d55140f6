// A projection's or the experts' forward product and input gradient in FP8. To the loads, two codes are one
// bf16 element, so this is the pipeline of sm90_groups.cuh with stages twice as deep.
#include "kernels/gemm/fp8.h"
#include "kernels/gemm/sm90/fp8_columnwise.cuh"
#include "kernels/gemm/sm90/grouped.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Arguments {
  GroupOperands operands;
  Results results;
  const float* a_peaks;
  const float* weight_peaks;
  float* peaks;
};

template <bool kBackward>
struct Fp8Step {
  static __device__ __forceinline__ void run(const Stage& stage, int strip, int step, bool adds,
                                             float (&sums)[kSums]) {
    const uint64_t b = kBackward ? slab_slice<kTileN>(stage.b[0], 0, step) : slice<true>(stage.b[0], step);
    issue<gmma::MMA_64x256x32_F32E4M3E4M3_SS_TN<>>(slice<true>(stage.a[strip], step), b, adds, sums);
  }
};

// A tile's columns of one weight.
struct WeightSlabs {
  const CUtensorMap& map;
  const GroupTile& tile;

  __device__ uint32_t bytes() const { return sizeof(Stage::b); }
  __device__ __forceinline__ void load(Stage& stage, TransferBarrier& barrier, int k) const {
    SharedSlabs::load_half(map, barrier, stage, tile.across * kTileN, k / kBox * kStageSlabs, tile.group);
  }
};

struct PeakWatcher {
  const Arguments& arguments;
  uint32_t sizes[2]{};  // bf16 pairs, whose signs mean nothing

  __device__ void see(int half, uint32_t pair) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(sizes[half]) : "r"(pair));
  }

  // Sizes order as their bits do. Rows past the end hold zeros, or with weights that are not finite, NaN.
  __device__ __forceinline__ void report(Corner strip) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t peak = max(sizes[half] << 16 & 0x7fff0000U, sizes[half] & 0x7fff0000U);
      for (int lanes = 1; lanes <= 2; lanes *= 2) peak = max(peak, __shfl_xor_sync(kAllLanes, peak, lanes));
      const int row = strip.row + WarpTeam::lane() / 4 + 8 * half;
      if (WarpTeam::lane() % 4 == 0 && row < arguments.operands.height)
        atomicMax(reinterpret_cast<uint32_t*>(arguments.peaks) + row, min(peak, 0x7f800000U));
      sizes[half] = 0;
    }
  }
};

struct WatchedStore : Store {
  PeakWatcher watcher;

  template <int kPiece>
  __device__ __forceinline__ void run(Outbox& outbox) {
    if (!has(kPiece)) return;
    Store::run<kPiece>(outbox);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      // Past the last column, an adapter's sums are of whatever the stage held before.
      const bool is_inside = at(kPiece).col + pair / 4 * 16 < results.width;
      watcher.see(pair % 2, is_inside ? pairs[kPiece * kPairs + pair] : 0);
    }
    if (kPiece == kPieces - 1 || !has(kPiece + 1)) watcher.report(corner);
  }
};

struct NoEpilogue {
  static constexpr int kPieces = 0;
};

template <bool kBackward, class Epilogue>
__device__ __forceinline__ void consume(const Arguments& arguments, Consumer& consumer, Epilogue& epilogue,
                                        int tile_width) {
  const GroupOperands& operands = arguments.operands;
  for (GroupTile tile; consumer.read_note(tile);) {
    const int strip = tile.row + consumer.first_row() / kBox * kStripSpacing;
    if (__all_sync(kAllLanes, strip >= tile.end)) {
      consumer.skip(operands.stages + operands.extra_stages);
      continue;
    }
    const int row = strip + consumer.first_row() % kBox;
    const auto peak_of = [&](int half) {
      return __ldg(arguments.a_peaks + min(row + WarpTeam::lane() / 4 + 8 * half, tile.end - 1));
    };
    const float peaks[] = {peak_of(0), peak_of(1), __ldg(arguments.weight_peaks + tile.group)};
    float sums[kSums];
    consumer.multiply<Fp8Step<kBackward>, true>(operands.stages * kStageSteps, false, sums, epilogue);
    const float scales[] = {scale_of(peaks[0]) * scale_of(peaks[2]), scale_of(peaks[1]) * scale_of(peaks[2])};
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= scales[i / 2 % 2];
    NoEpilogue none;
    consumer.multiply<Bf16Step<true, !kBackward>, true>(operands.extra_stages * kStageSteps, true, sums,
                                                        none);
    consumer.hold(epilogue, sums, {tile.across * tile_width, row < tile.end ? row : kNoRow});
  }
  consumer.finish(epilogue);
}

template <bool kBackward, bool kGathers, bool kInterleaved, class Epilogue>
__device__ __forceinline__ void multiply(const Arguments& arguments, Epilogue epilogue) {
  using Pipeline = GroupPipeline<!kBackward, kGathers, kInterleaved>;
  run_pipeline<kGathers>(
      [&](Producer<kGathers> producer) {
        const Pipeline pipeline{arguments.operands};
        GroupWalk<true> walk(arguments.operands);
        for (GroupTile tile; walk.next(tile);) {
          if constexpr (kBackward) {
            pipeline.send(producer, tile, WeightSlabs{arguments.operands.b, tile});
          } else {
            pipeline.send(producer, tile);
          }
        }
        producer.announce_end();
      },
      [&](Consumer consumer)
          TIGON_INLINE_LAMBDA { consume<kBackward>(arguments, consumer, epilogue, Pipeline::kTileWidth); });
}

template <bool kBackward, class Epilogue>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_fp8_product(const __grid_constant__ Arguments arguments) {
  multiply<kBackward, false, false>(arguments, Epilogue{{arguments.results}});
}

template <bool kBackward>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_fp8_picking(const __grid_constant__ Arguments arguments) {
  if constexpr (kBackward)
    multiply<true, true, false>(arguments, WatchedStore{{{arguments.results}}, {arguments}});
  else
    multiply<false, true, false>(arguments, Store{{arguments.results}});
}

template <bool kBackward>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_fp8_swiglu(const __grid_constant__ Arguments arguments) {
  using Epilogue = std::conditional_t<kBackward, Differentiate<Activation::swiglu, Unscaled, PeakWatcher>,
                                      Activate<Activation::swiglu, Unscaled, PeakWatcher>>;
  multiply<kBackward, false, !kBackward>(arguments, Epilogue{{arguments.results}, {}, {arguments}});
}

bool is_swiglu(const Fp8Gemm& op) { return op.a_rows == nullptr && op.peaks != nullptr; }

auto kernel_for(const Fp8Gemm& op) {
  if (op.a_rows != nullptr) return op.backward ? sm90_fp8_picking<true> : sm90_fp8_picking<false>;
  if (is_swiglu(op)) return op.backward ? sm90_fp8_swiglu<true> : sm90_fp8_swiglu<false>;
  if (op.backward) return sm90_fp8_product<true, Store>;
  return op.side.present() ? sm90_fp8_product<false, StoreSum> : sm90_fp8_product<false, Store>;
}

Matrix as_pairs(const uint8_t* codes, int64_t rows, int64_t cols) {
  return {const_cast<uint8_t*>(codes), DType::bf16, rows, cols / 2, cols / 2};
}

}  // namespace

void run(const Fp8Gemm& op, const Gpu& gpu) {
  const bool is_interleaved = is_swiglu(op) && !op.backward;
  const Matrix& result = is_interleaved ? op.activated : op.out;
  if (result.rows == 0) return;
  const int64_t width = is_swiglu(op) && op.backward ? result.cols / 2 : result.cols;
  const int64_t weight_rows = op.groups.count * (is_interleaved ? 2 * width : width);
  const GroupedGemm gemm{.a = as_pairs(op.a, op.a_count, op.depth),
                         .a_rows = op.a_rows,
                         .b = as_pairs(op.weights, weight_rows, op.depth),
                         .groups = op.groups,
                         .lora = op.lora,
                         .out = result};
  Arguments arguments{.operands = GroupOperands::of(gemm, width, is_interleaved ? kTileN / 2 : kTileN),
                      .results = Results::of(op.out, op.activated, op.side, width),
                      .a_peaks = op.a_peaks,
                      .weight_peaks = op.weight_peaks,
                      .peaks = op.peaks};
  if (op.backward)
    arguments.operands.b = SharedSlabs::map(op.weights, op.depth / kSlabRows, width, op.groups.count);
  launch(gpu, kernel_for(op), pipeline_grid(gpu), arguments);
}

}  // namespace tigon
