// A block takes 16 rows of the weights, and its warps divide their columns. Under SwiGLU, the rows are 8 of
// the gate and the same 8 of the up projection.
//
// A small kernel first multiplies by LoRA's A. The main kernel runs beside it, and waits for that result only
// when it has finished with the weights.
#include "kernels/decode_gemm/warp_gemm.cuh"

namespace tigon {
namespace {

using namespace decode;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerMultiprocessor = 2;
// LoRA's A has few rows, so blocks divide its columns too. Each takes this many, in one round of loads.
constexpr int kLoraSplitCols = kWarps * kLoadsInFlight * kWarpStepK;

// Where each segment begins, among a kernel's blocks and among the columns of its result.
struct Layout {
  int first_blocks[kMaxDecodeSegments + 1];
  int first_columns[kMaxDecodeSegments + 1];

  template <class RowsOf>
  static Layout of(const DecodeGemm& op, const RowsOf& rows_of) {
    Layout layout{};
    for (int i = 0; i < kMaxDecodeSegments; ++i) {
      const int rows = static_cast<int>(rows_of(op.segments[i]));
      layout.first_blocks[i + 1] = layout.first_blocks[i] + static_cast<int>(ceil_div(rows, kTileRows));
      layout.first_columns[i + 1] = layout.first_columns[i] + rows;
    }
    return layout;
  }

  int blocks() const { return first_blocks[kMaxDecodeSegments]; }
  TIGON_INLINE int columns() const { return first_columns[kMaxDecodeSegments]; }

  __device__ int segment_of_block() const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxDecodeSegments; ++i) index += first_blocks[i] <= blockIdx.x ? 1 : 0;
    return index;
  }
};

struct Arguments {
  DecodeGemm op;
  Layout weights;
  Layout ranks;
  int lora_splits;
  int resident_blocks;

  // Returns one split's part of x A^T, for all adapters.
  TIGON_INLINE Matrix low_rank(int split) const {
    const int64_t width = ranks.columns();
    return {op.workspace + split * op.x.rows * width, DType::f32, op.x.rows, width, width};
  }
};

// Eight rows of one segment: the upper or the lower half of a block's tile.
struct HalfTile {
  int segment;
  int first_row;
};

// The results of a block's warps, which are then added in a fixed order.
template <int kTiles>
struct WarpResults {
  float values[kWarps][kTiles * kTileTokens][kTileRows + 1];

  __device__ float sum(int token, int row) const {
    float total = 0.0F;
#pragma unroll
    for (const auto& of_warp : values) total += of_warp[token][row];
    return total;
  }
};

template <int kTiles, bool kHasNorm>
__global__ void __launch_bounds__(kThreads) decode_gemm_lora_a(const __grid_constant__ Arguments arguments) {
  __shared__ WarpResults<kTiles> results;
  const int index = arguments.ranks.segment_of_block();
  const Matrix& a = arguments.op.segments[index].lora_a;
  const int first_rank = (blockIdx.x - arguments.ranks.first_blocks[index]) * kTileRows;
  const int warp = threadIdx.x / kWarpSize;
  const LaneRows rows = {WeightRow::of(a, 16, first_rank + lane_row()),
                         WeightRow::of(a, 16, first_rank + 8 + lane_row())};
  const Steps steps{static_cast<int>(blockIdx.y) * kWarps + warp, arguments.lora_splits * kWarps};
  WarpGemm<kTiles, kHasNorm> gemm(arguments.op);
  gemm.prefetch(rows, 16, steps);
  // The main kernel reads x at once, so it may start only after the wait.
  wait_for_dependencies();
  launch_dependents();
  gemm.template accumulate<16>(rows, steps);
  gemm.store(results.values[warp]);
  __syncthreads();
  const Matrix out = arguments.low_rank(blockIdx.y);
  for (int i = threadIdx.x; i < out.rows * kTileRows; i += kThreads) {
    if (const int rank = first_rank + i % kTileRows; rank < a.rows)
      *out.at<float>(i / kTileRows, arguments.ranks.first_columns[index] + rank) =
          results.sum(i / kTileRows, i % kTileRows);
  }
}

// Adds the LoRA term of one half of the tile, or of both. Like the rest of the sum, it lacks the norm's rstd
// so far. The warps divide the ranks, and `warp` is this one's place among them.
template <class Gemm>
__device__ __forceinline__ void add_lora(Gemm& gemm, const Arguments& arguments, HalfTile half, int warp,
                                         bool adds_upper, bool adds_lower) {
  const DecodeSegment& segment = arguments.op.segments[half.segment];
  const Matrix& b = segment.lora_b;
  for (int first = warp * kWarpStepK; first < b.cols; first += kWarps * kWarpStepK) {
    const int rank = first + 8 * lane_in_quad();
    const auto factors = [&](bool is_added, int offset) {
      const int row = half.first_row + offset + lane_row();
      return is_added && rank < b.cols && row < b.rows ? load_bf16x8_streaming(b.at<BFloat16>(row, rank))
                                                       : uint4{};
    };
    const uint4 upper = factors(adds_upper, 0);
    const uint4 lower = factors(adds_lower, adds_upper ? 8 : 0);
    gemm.add(upper, lower, [&](int token) {
      Floats<8> sum{};
#pragma unroll 4
      for (int split = 0; split < (rank < b.cols ? arguments.lora_splits : 0); ++split) {
        const auto part = Access<float, 8>::load(arguments.low_rank(split), token,
                                                 arguments.ranks.first_columns[half.segment] + rank);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum[i] += part[i];
      }
      const auto pair = [&](int i) {
        return narrow_pair(segment.lora_scale * sum[i], segment.lora_scale * sum[i + 1]);
      };
      return uint4{pair(0), pair(2), pair(4), pair(6)};
    });
  }
}

// A thread finishes one token's result for the same row of both halves.
template <int kTiles>
__device__ void finish(const Arguments& arguments, const HalfTile (&halves)[2],
                       const WarpResults<kTiles>& results) {
  const DecodeGemm& op = arguments.op;
  const int token = threadIdx.x / 8;
  if (token >= op.x.rows) return;
  const float rstd =
      op.norm_weight.present()
          ? inverse_sqrt(results.sum(token, kTileRows) / static_cast<float>(op.x.cols) + op.eps)
          : 1.0F;
  float gate = 0.0F;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const DecodeSegment& segment = op.segments[halves[half].segment];
    const int row = halves[half].first_row + threadIdx.x % 8;
    if (row >= segment.weight.rows) return;
    const float bias = segment.bias.present() ? element(segment.bias, 0, row) : 0.0F;
    const float y = widen(narrow<BFloat16>(results.sum(token, 8 * half + threadIdx.x % 8) * rstd + bias));
    if (!op.swiglu) {
      const int col = arguments.weights.first_columns[halves[half].segment] + row;
      set_element(op.out, token, col, y + (op.residual.present() ? element(op.residual, token, col) : 0.0F));
    } else if (half == 0) {
      gate = y;
    } else {
      set_element(op.out, token, row, gate * sigmoid(gate) * y);
    }
  }
}

template <int kTiles, bool kHasNorm>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    decode_gemm(const __grid_constant__ Arguments arguments) {
  __shared__ WarpResults<kTiles> results;
  const DecodeGemm& op = arguments.op;
  const int index = op.swiglu ? 0 : arguments.weights.segment_of_block();
  const int first_row = (blockIdx.x - arguments.weights.first_blocks[index]) * (op.swiglu ? 8 : kTileRows);
  const HalfTile halves[2] = {{index, first_row}, {op.swiglu ? 1 : index, first_row + (op.swiglu ? 0 : 8)}};
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  WarpGemm<kTiles, kHasNorm> gemm(op);
  const int64_t bits = op.segments[index].bits;
  const auto row_of = [&](HalfTile half) {
    const DecodeSegment& segment = op.segments[half.segment];
    const int row = half.first_row + lane_row();
    if (threadIdx.x < kWarpSize && row < segment.lora_b.rows)
      sm80::prefetch_to_l2(segment.lora_b.at<BFloat16>(row, 0));
    return WeightRow::of(segment.weight, bits, row);
  };
  const LaneRows rows = {row_of(halves[0]), row_of(halves[1])};
  const Steps steps{warp, kWarps};
  const bool has_lora = arguments.ranks.columns() > 0;
  launch_dependents();
  if (!has_lora) {
    if (blockIdx.x < arguments.resident_blocks) gemm.prefetch(rows, bits, steps);
    wait_for_dependencies();
  }
  if (bits == 4) {
    gemm.template accumulate<4>(rows, steps);
  } else if (bits == 8) {
    gemm.template accumulate<8>(rows, steps);
  } else {
    gemm.template accumulate<16>(rows, steps);
  }
  if (has_lora) {
    wait_for_dependencies();
    // The last warps may have had fewer steps.
    add_lora(gemm, arguments, halves[0], kWarps - 1 - warp, true, !op.swiglu);
    if (op.swiglu) add_lora(gemm, arguments, halves[1], (kWarps - 1 - warp) ^ 1, false, true);
  }
  gemm.store(results.values[warp]);
  __syncthreads();
  finish(arguments, halves, results);
}

Arguments arguments_of(const DecodeGemm& op) {
  return {op, Layout::of(op, [](const DecodeSegment& segment) { return segment.weight.rows; }),
          Layout::of(op, [](const DecodeSegment& segment) { return segment.lora_a.rows; }),
          static_cast<int>(ceil_div(op.x.cols, kLoraSplitCols))};
}

template <int kTiles, bool kHasNorm>
void run_tiles(const DecodeGemm& op, const Gpu& gpu) {
  Arguments arguments = arguments_of(op);
  arguments.resident_blocks = kBlocksPerMultiprocessor * gpu.multiprocessors;
  launch(gpu, decode_gemm_lora_a<kTiles, kHasNorm>,
         {.blocks = dim3(arguments.ranks.blocks(), arguments.lora_splits),
          .threads = kThreads,
          .programmatic_launch = true},
         arguments);
  launch(gpu, decode_gemm<kTiles, kHasNorm>,
         {.blocks = dim3(op.swiglu ? ceil_div(op.out.cols, 8) : arguments.weights.blocks()),
          .threads = kThreads,
          .programmatic_launch = true},
         arguments);
}

}  // namespace

bool is_supported(const DecodeGemm& op) {
  const auto suits = [](std::initializer_list<Matrix> operands) {
    return all_bf16(operands) && all_aligned(operands, 8);
  };
  const DecodeSegment& first = op.segments[0];
  const DecodeSegment& second = op.segments[1];
  const bool is_gated =
      op.segment_count == 2 && first.weight.rows == second.weight.rows && first.bits == second.bits;
  return op.x.rows > 0 && suits({op.x, op.norm_weight}) && (is_gated || !op.swiglu) &&
         std::ranges::all_of(op.segments, [&](const DecodeSegment& segment) {
           return suits({segment.weight, segment.lora_a, segment.lora_b});
         });
}

int64_t workspace_size(const DecodeGemm& op) {
  const Arguments arguments = arguments_of(op);
  return arguments.lora_splits * op.x.rows * arguments.ranks.columns();
}

void run(const DecodeGemm& op, const Gpu& gpu) {
  static_assert(kMaxDecodeRows == 2 * kTileTokens);
  const bool has_norm = op.norm_weight.present();
  if (op.x.rows <= kTileTokens) return has_norm ? run_tiles<1, true>(op, gpu) : run_tiles<1, false>(op, gpu);
  has_norm ? run_tiles<2, true>(op, gpu) : run_tiles<2, false>(op, gpu);
}

}  // namespace tigon
