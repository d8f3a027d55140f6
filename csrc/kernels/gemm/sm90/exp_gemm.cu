// The LM head's GEMM, whose epilogue exponentiates the logits. kernels/softmax/unnormalized.h defines it.
#include "kernels/gemm/sm90/grouped.cuh"
#include "kernels/softmax/unnormalized.h"

namespace tigon {
namespace {

using namespace sm90;

static_assert(kExpTileCols == kTileN);

using Pipeline = GroupPipeline</*kTransposed=*/true, /*kGathers=*/false>;

struct Arguments {
  GroupOperands operands;
  Results results;
  ExpGemm op;
};

// A thread holds parts of two rows. Its pair p belongs to row p % 2, and lies 8 * (p / 2) columns from its
// first.
struct ExpEpilogue : RoundedStrip {
  static constexpr int kRepeats = kChunks;
  static constexpr int kPieces = 2;
  static constexpr int kPiecePairs = kPairs / kPieces;
  static constexpr uint32_t kMinusInfinities = 0xff80ff80U;

  const ExpGemm& op;
  int targets[2];
  float shifts[2];
  float sums[2];
  uint32_t maxima[2];  // bf16 pairs

  __device__ int row(int half) const { return coord.row + WarpTeam::lane() / 4 + 8 * half; }
  __device__ bool has_row(int half) const { return coord.row != kNoRow && row(half) < op.hidden.rows; }

  __device__ __forceinline__ void begin(StagingBuffer&, const float (&acc)[kAccumulators], TileCoord origin) {
    round_from(acc, origin);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      targets[half] = has_row(half) ? op.out.targets[row(half)] : -1;
      shifts[half] = has_row(half) && op.repeats != nullptr ? op.out.shifts[row(half)] : kDefaultShift;
      sums[half] = 0.0F;
      maxima[half] = kMinusInfinities;
    }
  }

  template <int kPiece>
  __device__ __forceinline__ void run(StagingBuffer& staging, int chunk) {
    if (!has(chunk)) return;
    uint32_t* logits = pairs + kPiece * kPiecePairs;
    mask(logits, at(chunk).col + kPiece * kBox / kPieces);
#pragma unroll
    for (int pair = 0; pair < kPiecePairs; ++pair) {
      const int half = pair % 2;
      asm("max.bf16x2 %0, %0, %1;" : "+r"(maxima[half]) : "r"(logits[pair]));
      const float low = exponential(sm90::widen(logits + pair, 0) - shifts[half]);
      const float high = exponential(sm90::widen(logits + pair, 1) - shifts[half]);
      sums[half] += low + high;
      logits[pair] = narrow_pair(low, high);
    }
    if constexpr (kPiece == kPieces - 1) {
      staging.store_packed(results.out, at(chunk), pairs);
      pop_chunks<1>();
      if (!has(chunk + 1)) store_stats();
    }
  }

  // Records the targets' logits, and replaces them and any columns past the end by -infinity. Few pieces have
  // either.
  __device__ __forceinline__ void mask(uint32_t* logits, int first_col) const {
    constexpr unsigned kCols = kBox / kPieces;
    const auto holds = [&](int col) { return static_cast<unsigned>(col - first_col) < kCols; };
    const bool is_cut = first_col + static_cast<int>(kCols) > results.width;
    if (!__any_sync(kAllLanes, holds(targets[0]) || holds(targets[1]) || is_cut)) return;
#pragma unroll
    for (int i = 0; i < 2 * kPiecePairs; ++i) {
      const int half = i / 2 % 2;
      const int col = first_col + i / 4 * 8 + WarpTeam::lane() % 4 * 2 + i % 2;
      if (col == targets[half]) op.out.target_logits[row(half)] = sm90::widen(logits, i);
      if (col == targets[half] || col >= results.width)
        logits[i / 2] = __byte_perm(logits[i / 2], kMinusInfinities, i % 2 == 0 ? 0x3254 : 0x7610);
    }
  }

  __device__ __forceinline__ void store_stats() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float max = fmaxf(sm90::widen(maxima + half, 0), sm90::widen(maxima + half, 1));
      for (int lanes = 1; lanes <= 2; lanes *= 2) max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, lanes));
      const float sum = WarpTeam::sum(sums[half], 4);
      if (WarpTeam::lane() % 4 == 0 && has_row(half))
        op.out.stats[coord.col / kTileN * op.hidden.rows + row(half)] = {sum, max};
    }
  }
};

__global__ void __launch_bounds__(kGemmThreads, 1)
    sm90_exp_gemm(const __grid_constant__ Arguments arguments) {
  if (arguments.op.repeats != nullptr) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (*arguments.op.repeats == 0) return;
  }
  const Pipeline pipeline{arguments.operands};
  pipeline.run_with</*kSupportsDense=*/true>([&](Consumer consumer) TIGON_INLINE_LAMBDA {
    ExpEpilogue epilogue{{arguments.results}, arguments.op};
    pipeline.consume(consumer, epilogue);
  });
}

}  // namespace

void run(const ExpGemm& op, const Gpu& gpu) {
  const Matrix& out = op.out.values;
  const GroupedGemm gemm{.a = op.hidden, .b = op.weight, .transposed = true, .out = out};
  const Arguments arguments{GroupOperands::of(gemm, gpu, out.cols), Results::of(out, {}, {}, out.cols), op};
  launch(gpu, sm90_exp_gemm, arguments.operands.schedule.grid(), arguments);
}

}  // namespace tigon
