// The decode GEMM's main loop. The weights are the MMA's A operand, so that few tokens waste only its narrow
// N dimension. In a step, lane 4g + t takes columns [16t, 16t + 16) of both operands, so it needs no ldmatrix
// and reads quantised values in whole words.
//
// An RMSNorm costs no pass of its own: its weight scales W's columns in registers, and the epilogue applies
// rstd.
#include "core/kernel_table.h"
#include "core/sm80.cuh"
#include "core/warp_mma.cuh"
#include "kernels/decode_gemm/schedule.cuh"
#include "kernels/quantize/formats.h"

namespace tigon::decode {
namespace {

constexpr int kThreads = kGemmWarps * kWarpSize;
constexpr int kChunkBytes = 16;
constexpr int kRowBytes = kStepCols * sizeof(BFloat16);
constexpr int kWeightBytes = kTileRows * kRowBytes;
constexpr int kScalesOffset = kWeightBytes / 2;  // Quantised values fill at most half of a stage's weights.

// A lane's 16 columns of one row, as pairs of bf16.
struct Fragment {
  uint4 halves[2];

  __device__ uint32_t& pair(int index) { return reinterpret_cast<uint32_t*>(halves)[index]; }

  // Odd rows have their adjacent chunks swapped, so that eight lanes reach all banks.
  static __device__ int chunk_offset(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (row & 1)) * kChunkBytes;
  }

  static __device__ Fragment read(const char* rows, int row) {
    const auto half = [&](int index) {
      return *reinterpret_cast<const uint4*>(rows + chunk_offset(row, 2 * lane_in_quad() + index));
    };
    return {{half(0), half(1)}};
  }

  // `level` takes the quantised value in the low bits of its argument.
  template <int kBits, class Level>
  static __device__ Fragment dequantize(const char* rows, int row, float scale, const Level& level) {
    const auto words = reinterpret_cast<const Pack<uint32_t, kBits / 2>*>(rows)[4 * row + lane_in_quad()];
    const auto value = [&](int col) { return scale * level(words.values[col * kBits / 32] >> col * kBits % 32); };
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 8; ++i) fragment.pair(i) = narrow_pair(value(2 * i), value(2 * i + 1));
    return fragment;
  }

  // Multiplies by `factors`, or by 1 + `factors`, and rounds once.
  __device__ void scale(Fragment factors, bool from_one) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair(i)) : "r"(factors.pair(i)), "r"(from_one ? pair(i) : 0));
  }
};

// One of a block's steps.
struct Cursor {
  int tile;
  int step;
  WeightRows weights;

  __device__ Cursor(const Schedule& schedule, int index)
      : tile(index / schedule.steps), step(index % schedule.steps), weights(schedule.rows_from(tile)) {}

  __device__ void advance(const Schedule& schedule) {
    if (++step < schedule.steps) return;
    step = 0;
    weights = schedule.rows_from(++tile);
  }

  __device__ const char* address(int row, int byte) const {
    return weights.data + int64_t{row} * weights.row_bytes + step * (kStepCols / 8) * weights.bits + byte;
  }

  // L2 fetches 64 bytes at a time.
  __device__ void prefetch() const {
    const int row = threadIdx.x / 2;
    const char* first = address(row, threadIdx.x % 2 * (kStepCols / 16) * weights.bits);
    if (row < weights.rows && reinterpret_cast<uintptr_t>(first) % 64 == 0) sm80::prefetch_to_l2(first);
  }
};

// kTokenWarps warps share the same rows of the weights, and each takes kTiles tiles of 8 tokens.
template <int kTokenWarps, int kTiles>
class BlockGemm {
 public:
  static constexpr int kTokens = kTokenWarps * kTiles * 8;
  // A stage holds the weights, the tokens and the norm's weight.
  static constexpr int kStageBytes = kWeightBytes + (kTokens + 1) * kRowBytes;
  static constexpr int kStages = kPortableCapabilities.shared_bytes / kStageBytes;

  __device__ BlockGemm(const DecodeGemm& op, const Schedule& schedule, char* stages)
      : op_(op), schedule_(schedule), stages_(stages) {}

  __device__ __forceinline__ void run() {
    const int first = blockIdx.x * schedule_.block_steps;
    const int count = min(schedule_.block_steps, schedule_.all_steps - first);
    Cursor multiplied(schedule_, first);
    Cursor loaded = multiplied;
    Cursor prefetched = multiplied;
    const auto prefetch = [&](int index) {
      if (index >= count || schedule_.prefetch_steps == 0) return;
      prefetched.prefetch();
      prefetched.advance(schedule_);
    };
    const auto load = [&](int index) {
      if (index < count) {
        load_stage(stage(index), loaded);
        loaded.advance(schedule_);
      }
      sm80::commit_copies();
    };

    // Prefetching is safe before the previous kernel ends, and keeps the memory busy in between.
    for (int index = 0; index < schedule_.prefetch_steps; ++index) prefetch(index);
    wait_for_previous_kernel();
    for (int index = 0; index < kStages - 1; ++index) load(index);
    if (op_.norm_weight.present()) sum_squares();
    for (int index = 0; index < count; ++index) {
      sm80::wait_for_copies<kStages - 2>();
      __syncthreads();
      load(index + kStages - 1);
      prefetch(index + schedule_.prefetch_steps);
      multiply(stage(index), multiplied);
      if (multiplied.step + 1 == schedule_.steps || index + 1 == count) store(multiplied.tile);
      multiplied.advance(schedule_);
    }
  }

 private:
  static constexpr int kLaneRows = 2 * kTokenWarps;
  static constexpr int kWarpRows = 8 * kLaneRows;

  __device__ char* stage(int index) const { return stages_ + index % kStages * kStageBytes; }
  static __device__ int first_warp_row() { return threadIdx.x / kWarpSize / kTokenWarps * kWarpRows; }
  static __device__ int first_warp_token() { return threadIdx.x / kWarpSize % kTokenWarps * kTiles * 8; }

  // A stage holds the rows in an order that gives each lane adjacent ones, which it can store as a vector.
  static __device__ int row_at(int place) {
    return place / kWarpRows * kWarpRows + place % 8 * kLaneRows + place % kWarpRows / 8;
  }

  __device__ __forceinline__ void load_stage(char* stage, const Cursor& at) const {
    const uint32_t shared = sm80::shared_address(stage);
    if (at.weights.bits == 16) {
      load_weights<16>(shared, at);
    } else {
      at.weights.bits == 8 ? load_weights<8>(shared, at) : load_weights<4>(shared, at);
      load_scales(shared + kScalesOffset, at);
    }
    const int chunk = threadIdx.x % 8;
    const int col = at.step * kStepCols + chunk * 8;
    const auto load_row = [&](int place, const Matrix& matrix, int row) {
      sm80::cp_async(shared + kWeightBytes + Fragment::chunk_offset(place, chunk),
                     matrix.at<BFloat16>(row, col), row < matrix.rows);
    };
#pragma unroll
    for (int first = 0; first < kTokens; first += kThreads / 8) {
      if (const int token = first + threadIdx.x / 8; token < kTokens) load_row(token, op_.x, token);
    }
    if (threadIdx.x < 8 && op_.norm_weight.present()) load_row(kTokens, op_.norm_weight, 0);
  }

  template <int kBits>
  __device__ __forceinline__ void load_weights(uint32_t shared, const Cursor& at) const {
    constexpr int kRowChunks = kStepCols * kBits / 8 / kChunkBytes;
    const int chunk = threadIdx.x % kRowChunks;
#pragma unroll
    for (int first = 0; first < kTileRows; first += kThreads / kRowChunks) {
      const int place = first + threadIdx.x / kRowChunks;
      const int offset =
          kBits == 16 ? Fragment::chunk_offset(place, chunk) : (place * kRowChunks + chunk) * kChunkBytes;
      const int row = row_at(place);
      if (kBits == 16 && schedule_.evicts) {
        sm80::cp_async_streaming(shared + offset, at.address(row, chunk * kChunkBytes), row < at.weights.rows);
      } else {
        sm80::cp_async(shared + offset, at.address(row, chunk * kChunkBytes), row < at.weights.rows);
      }
    }
  }

  // The smallest asynchronous copy is a word, so each scale comes with its neighbour.
  __device__ __forceinline__ void load_scales(uint32_t shared, const Cursor& at) const {
    if (threadIdx.x >= kTileRows) return;
    const int row = row_at(threadIdx.x);
    sm80::cp_async_word(shared + 4 * threadIdx.x, at.weights.scales + (scale_index(row, at) & ~1),
                        row < at.weights.rows);
  }

  __device__ int scale_index(int row, const Cursor& at) const { return row * schedule_.steps + at.step; }

  __device__ __forceinline__ void read_weights(Fragment (&rows)[kLaneRows], const char* stage,
                                               const Cursor& at) const {
    const auto read_each = [&](const auto& read) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) rows[i] = read(first_warp_row() + 8 * i + lane_row());
    };
    const auto scale = [&](int place) {
      const auto* scales = reinterpret_cast<const BFloat16*>(stage + kScalesOffset);
      return widen(scales[2 * place + (scale_index(row_at(place), at) & 1)]);
    };
    if (at.weights.bits == 16) {
      read_each([&](int place) { return Fragment::read(stage, place); });
    } else if (at.weights.bits == 8) {
      const auto level = [](uint32_t q) { return Int8Format::level(q); };
      read_each([&](int place) { return Fragment::dequantize<8>(stage, place, scale(place), level); });
    } else {
      // Each half of the warp holds the table of levels, and a shuffle reads only its index's low bits.
      const auto level = [&](uint32_t q) { return __shfl_sync(kAllLanes, nf4_level_, q, 16); };
      read_each([&](int place) { return Fragment::dequantize<4>(stage, place, scale(place), level); });
    }
  }

  __device__ __forceinline__ void multiply(const char* stage, const Cursor& at) {
    Fragment rows[kLaneRows];
    read_weights(rows, stage, at);
    if (op_.norm_weight.present()) {
      const Fragment factors = Fragment::read(stage + kWeightBytes, kTokens);
#pragma unroll
      for (Fragment& row : rows) op_.norm_is_from_one ? row.scale(factors, true) : row.scale(factors, false);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Fragment token = Fragment::read(stage + kWeightBytes, first_warp_token() + 8 * tile + lane_row());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < kLaneRows; i += 2)
          mma_warp_step(acc_[tile][i / 2], rows[i].halves[half], rows[i + 1].halves[half], token.halves[half]);
      }
    }
  }

  // Writes the accumulators as this block's partial sum of a tile, and clears them.
  __device__ __forceinline__ void store(int tile) {
    const Matrix partial = schedule_.partial_of(blockIdx.x, tile);
#pragma unroll
    for (int index = 0; index < 2 * kTiles; ++index) {
      Floats<kLaneRows> sums;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        float& sum = acc_[index / 2][i / 2][i % 2 * 2 + index % 2];
        sums[i] = sum;
        sum = 0.0F;
      }
      const int token = first_warp_token() + index / 2 * 8 + 2 * lane_in_quad() + index % 2;
      if (token < partial.rows)
        Access<float, kLaneRows>::store(partial, token, first_warp_row() + lane_row() * kLaneRows, sums);
    }
  }

  __device__ void sum_squares() const {
    for (int token = blockIdx.x; token < schedule_.tokens; token += gridDim.x) {
      float sum = 0.0F;
      for (int col = threadIdx.x * 8; col < op_.x.cols; col += kThreads * 8) {
        for (const float value : TunedAccess::load(op_.x, token, col).values) sum += value * value;
      }
      sum = WarpTeam::sum(sum);
      if (WarpTeam::lane() == 0) schedule_.squares[token * kGemmWarps + threadIdx.x / kWarpSize] = sum;
    }
  }

  const DecodeGemm& op_;
  const Schedule& schedule_;
  char* stages_;
  float nf4_level_ = Nf4Format::level(threadIdx.x);
  MmaAccumulator acc_[kTiles][kLaneRows / 2]{};
};

// The registers that remain let a block start, and prefetch, while the previous epilogue still runs.
template <class Gemm>
__global__ void __maxnreg__(Gemm::kTokens > 96 ? 160 : 136)
    decode_gemm(const __grid_constant__ DecodeGemm op, const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(128) char stages[];
  Gemm(op, schedule, stages).run();
}

// Launches the first of these that holds all the tokens.
template <class Gemm, class... Larger>
void launch_smallest(const DecodeGemm& op, const Schedule& schedule, const Gpu& gpu) {
  if constexpr (sizeof...(Larger) > 0) {
    if (schedule.tokens > Gemm::kTokens) return launch_smallest<Larger...>(op, schedule, gpu);
  }
  // Blocks that start early would share the SMs that are free first, unless each takes over half of one.
  const int shared_bytes = larger(Gemm::kStages * Gemm::kStageBytes, gpu.capabilities.shared_bytes / 2 + 1024);
  launch(gpu, decode_gemm<Gemm>,
         {.blocks = dim3(schedule.blocks()),
          .threads = kThreads,
          .shared_bytes = shared_bytes,
          .programmatic_launch = true},
         op, schedule);
}

}  // namespace

void run_stream_k(const DecodeGemm& op, const Schedule& schedule, const Gpu& gpu) {
  using Largest = BlockGemm<2, 8>;
  static_assert(Largest::kTokens == kMaxDecodeRows);
  launch_smallest<BlockGemm<1, 1>, BlockGemm<1, 2>, BlockGemm<1, 4>, BlockGemm<2, 4>, BlockGemm<2, 5>,
                  BlockGemm<2, 6>, Largest>(op, schedule, gpu);
}

}  // namespace tigon::decode
