// The decode GEMM's schedule and its epilogue.
#include "core/moe_switch.h"
#include "core/sm80.cuh"
#include "core/warp_mma.cuh"
#include "kernels/decode_gemm/schedule.cuh"

namespace tigon::decode {
namespace {

constexpr int kEpilogueWarps = 2;
constexpr int kStripTokens = 16;
constexpr int kStripCols = 32;

// Lane 4g + t's kWidth adjacent values of tokens g and g + 8.
template <int kWidth>
struct TokenPair {
  Floats<kWidth> tokens[2];
};

// One warp's 16 tokens and 32 columns of a segment. Lane 4g + t holds columns [8t, 8t + 8).
class Strip {
 public:
  __device__ Strip(const DecodeGemm& op, const Schedule& schedule)
      : op_(op),
        schedule_(schedule),
        first_col_((blockIdx.x * kEpilogueWarps + threadIdx.x / kWarpSize) * kStripCols) {}

  __device__ int first_col() const { return first_col_; }
  __device__ int col() const { return first_col_ + 8 * lane_in_quad(); }
  __device__ int token(int half) const { return blockIdx.y * kStripTokens + 8 * half + lane_row(); }

  __device__ void prefetch_lora(int index) const {
    const Matrix& b = op_.segments[index].lora_b;
    if (const int row = first_col_ + WarpTeam::lane(); row < b.rows) sm80::prefetch_to_l2(b.at<BFloat16>(row, 0));
  }

  // Returns the segment's y, rounded to bf16.
  __device__ __forceinline__ TokenPair<8> project(int index) const {
    const DecodeSegment& segment = op_.segments[index];
    const float rstds[2] = {rstd(0), rstd(1)};
    TokenPair<8> y = sum_partials<8>(2 * index, col());
    MmaAccumulator lora[4]{};
    for (int rank = 0; rank < segment.lora_a.rows; rank += 16) add_lora(lora, index, rank, rstds);
    Floats<8> bias{};
    if (segment.bias.present() && col() < segment.bias.cols) bias = AlignedAccess::load(segment.bias, 0, col());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& value = y.tokens[half][i];
        value = widen(narrow<BFloat16>(value * rstds[half] + lora[i / 2][2 * half + i % 2] + bias[i]));
      }
    }
    return y;
  }

 private:
  // A lane past the last token repeats it, because the whole warp must reach the MMAs.
  __device__ int read_token(int half) const { return min(token(half), schedule_.tokens - 1); }

  __device__ float rstd(int half) const {
    if (!op_.norm_weight.present()) return 1.0F;
    const Matrix squares{schedule_.squares, DType::f32, schedule_.tokens, kGemmWarps, kGemmWarps};
    float sum = 0.0F;
    for (const float part : Access<float, kGemmWarps>::load(squares, read_token(half), 0).values) sum += part;
    return inverse_sqrt(sum / static_cast<float>(op_.x.cols) + op_.eps);
  }

  // Returns the GEMM's results for one of the schedule's matrices, from `row` on. They are zeros between the
  // matrix's last row and the end of its tile.
  template <int kWidth>
  __device__ __forceinline__ TokenPair<kWidth> sum_partials(int matrix, int row) const {
    const int tile = schedule_.first_tiles[matrix] + row / kTileRows;
    const int last = ((tile + 1) * schedule_.steps - 1) / schedule_.block_steps;
    TokenPair<kWidth> sums{};
    // A batch's loads are all in flight together.
    constexpr int kBatch = 4;
    for (int first = tile * schedule_.steps / schedule_.block_steps; first <= last; first += kBatch) {
      Floats<kWidth> parts[2 * kBatch]{};
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        if (const int block = first + i / 2; block <= last) {
          parts[i] =
              Access<float, kWidth>::load(schedule_.partial_of(block, tile), read_token(i % 2), row % kTileRows);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kBatch * kWidth; ++i)
        sums.tokens[i / kWidth % 2][i % kWidth] += parts[i / kWidth][i % kWidth];
    }
    return sums;
  }

  // Adds the term of 16 ranks, of which a lane takes 4. MMA j computes columns 2j and 2j + 1 of every lane's.
  __device__ __forceinline__ void add_lora(MmaAccumulator (&acc)[4], int index, int first_rank,
                                           const float (&rstds)[2]) const {
    const DecodeSegment& segment = op_.segments[index];
    const int rank = first_rank + 4 * lane_in_quad();
    uint2 factors[4]{};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = first_col_ + lane_row() / 2 * 8 + 2 * j + lane_row() % 2;
      if (row < segment.lora_b.rows && rank < segment.lora_b.cols)
        factors[j] = *reinterpret_cast<const uint2*>(segment.lora_b.at<BFloat16>(row, rank));
    }
    const TokenPair<4> h = sum_partials<4>(2 * index + 1, rank);
    const auto pair = [&](int half, int i) {
      const float scale = segment.lora_scale * rstds[half];
      return narrow_pair(scale * h.tokens[half][i], scale * h.tokens[half][i + 1]);
    };
    const uint4 activations{pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
#pragma unroll
    for (int j = 0; j < 4; ++j) mma_m16n8k16(acc[j], activations, factors[j]);
  }

  const DecodeGemm& op_;
  const Schedule& schedule_;
  int first_col_;
};

__global__ void __launch_bounds__(kEpilogueWarps* kWarpSize)
    decode_gemm_epilogue(const __grid_constant__ DecodeGemm op, const __grid_constant__ Schedule schedule) {
  const int index = blockIdx.z;
  const int64_t width = op.segments[index].weight.rows;
  const Strip strip(op, schedule);
  strip.prefetch_lora(index);
  if (op.swiglu) strip.prefetch_lora(1);
  wait_for_previous_kernel();
  if (strip.first_col() >= width) return;

  int64_t col = strip.col();
  for (int before = 0; before < index; ++before) col += op.segments[before].weight.rows;
  const auto is_inside = [&](int half) { return strip.token(half) < op.out.rows && strip.col() < width; };
  TokenPair<8> other{};  // the residual, or SwiGLU's second input
  if (op.swiglu) other = strip.project(1);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (op.residual.present() && is_inside(half))
      other.tokens[half] = AlignedAccess::load(op.residual, strip.token(half), col);
  }
  TokenPair<8> y = strip.project(index);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& value = y.tokens[half][i];
      value = op.swiglu ? value * sigmoid(value) * other.tokens[half][i] : value + other.tokens[half][i];
    }
    if (is_inside(half)) AlignedAccess::store(op.out, strip.token(half), col, y.tokens[half]);
  }
}

WeightRows rows_of(const Matrix& matrix, int64_t bits) {
  const auto* data = static_cast<const char*>(matrix.data);
  const int64_t row_bytes = matrix.stride * bits / 8;
  return {data, reinterpret_cast<const BFloat16*>(data + matrix.rows * row_bytes), static_cast<int>(row_bytes),
          static_cast<int>(matrix.rows), static_cast<int>(bits)};
}

}  // namespace

Schedule Schedule::of(const DecodeGemm& op, const Gpu& gpu) {
  // Shorter runs would spend more on their partial sums than they save.
  constexpr int64_t kMinBlockSteps = 4;
  Schedule schedule{.steps = static_cast<int>(op.x.cols / kStepCols), .tokens = static_cast<int>(op.x.rows)};
  int tiles = 0;
  for (int i = 0; i < 2 * kMaxDecodeSegments; ++i) {
    const DecodeSegment& segment = op.segments[i / 2];
    schedule.matrices[i] = i % 2 == 0 ? rows_of(segment.weight, segment.bits) : rows_of(segment.lora_a, 16);
    schedule.first_tiles[i + 1] = tiles += static_cast<int>(ceil_div(schedule.matrices[i].rows, kTileRows));
  }
  schedule.all_steps = tiles * schedule.steps;
  schedule.block_steps =
      static_cast<int>(larger(kMinBlockSteps, ceil_div(schedule.all_steps, gpu.multiprocessors)));
  schedule.prefetch_steps = static_cast<int>(tuning("TIGON_PF", 7) * 16 / op.segments[0].bits);
  schedule.evicts = tuning("TIGON_EV", 1);
  return schedule;
}

}  // namespace tigon::decode

namespace tigon {

bool is_supported(const DecodeGemm& op) {
  const auto supports = [](const DecodeSegment& segment) {
    return all_bf16({segment.weight, segment.lora_a, segment.lora_b}) && segment.weight.rows % 8 == 0 &&
           all_aligned({segment.weight, segment.bias, segment.lora_a}, 8) && all_aligned({segment.lora_b}, 4);
  };
  const bool is_gated = op.segment_count == 2 && op.segments[0].weight.rows == op.segments[1].weight.rows;
  return all_bf16({op.x, op.norm_weight}) && all_aligned({op.x, op.norm_weight, op.residual}, 8) &&
         op.x.rows > 0 && op.x.cols % decode::kStepCols == 0 && (is_gated || !op.swiglu) &&
         std::ranges::all_of(op.segments, supports);
}

int64_t workspace_size(const DecodeGemm& op, const Gpu& gpu) {
  return decode::Schedule::of(op, gpu).partials_size() + op.x.rows * decode::kGemmWarps;
}

void run(const DecodeGemm& op, const Gpu& gpu) {
  using namespace decode;
  Schedule schedule = Schedule::of(op, gpu);
  schedule.partials = op.workspace;
  schedule.squares = op.workspace + schedule.partials_size();
  run_stream_k(op, schedule, gpu);

  int64_t width = 0;
  for (const DecodeSegment& segment : op.segments) width = larger(width, segment.weight.rows);
  const dim3 blocks(ceil_div(width, kEpilogueWarps * kStripCols), ceil_div(op.x.rows, kStripTokens),
                    op.swiglu ? 1 : op.segment_count);
  launch(gpu, decode_gemm_epilogue,
         {.blocks = blocks, .threads = kEpilogueWarps * kWarpSize, .programmatic_launch = true}, op, schedule);
}

}  // namespace tigon
