// RMSNorm and LoRA's first GEMM in one kernel. A block takes up to 32 whole rows, and its warps split K. They
// load x and A straight into the tensor cores' registers, and sum the squares on the way. The block then
// reads its rows again, now from L2, to write the norm's output.
#include <climits>

#include "core/access.h"
#include "core/warp_mma.cuh"
#include "kernels/dropout/mask.h"
#include "kernels/lora/lora.h"
#include "kernels/lora/sm80/tile.cuh"

namespace tigon {
namespace {

using namespace lora;

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRows = 32;
constexpr int kMinRows = 8;  // With fewer rows on each SM, reading A takes longer than the separate kernels.
constexpr int kMaxSlices = 3;  // The accumulators of more would not fit in registers.
constexpr int kPack = 8;
constexpr int kStepK = kWarps * kWarpStepK;
constexpr int kRowGroups = kRows / 8;  // A lane holds one row of each group.
// Outside the MMAs, a row has one thread for each rank of a slice.
static_assert(kThreads == kRows * kLoraSlice && kWarps == kLoraSlice);

// Up to 16 ranks of one adapter.
struct Slice {
  Matrix a;
  Matrix h;
  float scale;
  float dropout;
  const int32_t* seed;
};

struct Arguments {
  NormForward norm;
  Slice slices[kMaxSlices];
  int block_rows;
};

struct Shared {
  float sums[kWarps][kRows * kLoraSlice];
  float squares[kWarps][kRows];
  uint32_t row_keys[kMaxSlices][kRows];
};

// A warp's [32, 16] accumulators for one slice, as 2 x 2 MMA tiles.
using SliceSums = MmaAccumulator[2][2];

__device__ int thread_row() { return threadIdx.x / kLoraSlice; }
__device__ int thread_in_row() { return threadIdx.x % kLoraSlice; }

__device__ __forceinline__ Floats<kPack> unpack(uint4 words) { return TunedAccess::load({&words}, 0, 0); }
__device__ __forceinline__ uint4 pack(const Floats<kPack>& x) {
  return {narrow_pair(x[0], x[1]), narrow_pair(x[2], x[3]), narrow_pair(x[4], x[5]), narrow_pair(x[6], x[7])};
}

__device__ __forceinline__ uint4 masked(uint4 words, DropoutMask mask, uint32_t row_key, int col) {
  const auto pair = [&](uint32_t bits, int i) {
    return masked_pair(bits, mask, row_key,
                       {DropoutMask::column_key(col + i), DropoutMask::column_key(col + i + 1)});
  };
  return {pair(words.x, 0), pair(words.y, 2), pair(words.z, 4), pair(words.w, 6)};
}

// Registers hold only one step, so the loads of later steps are started into L2.
__device__ void prefetch_step(const Matrix& x, int first_col) {
  const int col = first_col + thread_in_row() * kWarpStepK;
  if (thread_row() < x.rows && col < x.cols) sm80::prefetch_to_l2(x.at<BFloat16>(thread_row(), col));
}

// Accumulates the warp's share of bf16(x * weight) A^T, and leaves that of x's squares in shared memory.
template <int kSlices, bool kMasked>
__device__ __forceinline__ void multiply(SliceSums (&sums)[kSlices], const Arguments& op, const Matrix& x,
                                         Shared& shared) {
  const int last_row = static_cast<int>(x.rows) - 1;
  const int stride = static_cast<int>(x.stride);
  float squares[kRowGroups] = {};
  prefetch_step(x, kStepK);
  prefetch_step(x, 2 * kStepK);
#pragma unroll 1
  for (int k = warp_index() * kWarpStepK + lane_in_quad() * kPack; k < x.cols; k += kStepK) {
    // Rows and ranks past the end repeat earlier ones, and their results are dropped.
    uint4 rows[kRowGroups];
    uint4 ranks[kSlices][2];
#pragma unroll
    for (int i = 0; i < kRowGroups; ++i)
      rows[i] = load_bf16x8_streaming(x.at<BFloat16>(0, smaller(8 * i + lane_row(), last_row) * stride + k));
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const Matrix& a = op.slices[i / 2].a;
      ranks[i / 2][i % 2] = load_bf16x8_streaming(a.at<BFloat16>(i % 2 * (a.rows - 8) + lane_row(), k));
    }
    prefetch_step(x, (k / kStepK + 3) * kStepK);
    const auto weight = TunedAccess::load(op.norm.weight, 0, k);
#pragma unroll
    for (int i = 0; i < kRowGroups; ++i) {
      auto values = unpack(rows[i]);
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        squares[i] += values[j] * values[j];
        values[j] *= op.norm.offset + weight[j];
      }
      rows[i] = pack(values);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      const int slice = i / 2;
      const auto operand = [&](int group) {
        if constexpr (!kMasked) return rows[group];
        return masked(rows[group], DropoutMask(op.slices[slice].dropout),
                      shared.row_keys[slice][8 * group + lane_row()], k);
      };
      const uint4 upper = operand(i % 2 * 2);
      const uint4 lower = operand(i % 2 * 2 + 1);
#pragma unroll
      for (int j = 0; j < 2; ++j) mma_warp_step(sums[slice][i % 2][j], upper, lower, ranks[slice][j]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRowGroups; ++i)
    shared.squares[warp_index()][8 * i + lane_row()] = WarpTeam::sum(squares[i], 4);
}

// Returns the element of the thread's row and rank.
__device__ __forceinline__ float sum_over_warps(const SliceSums& sums, Shared& shared) {
#pragma unroll
  for (int i = 0; i < 2 * kRowGroups; ++i) {
    const float* pair = sums[i / 4][i % 2] + i / 2 % 2 * 2;
    const int index = (i / 2 * 8 + fragment_row()) * kLoraSlice + i % 2 * 8 + fragment_col();
    *reinterpret_cast<float2*>(&shared.sums[warp_index()][index]) = {pair[0], pair[1]};
  }
  __syncthreads();
  float total = 0.0F;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total += shared.sums[warp][threadIdx.x];
  __syncthreads();
  return total;
}

__device__ __forceinline__ void normalize_row(const NormForward& norm, int64_t row, float rstd) {
  constexpr int kBatch = 8;
  constexpr int kStep = kLoraSlice * kPack;
  const int width = static_cast<int>(norm.x.cols);
#pragma unroll 1
  for (int first = thread_in_row() * kPack; first < width; first += kBatch * kStep) {
    uint4 words[kBatch];
    uint4 weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int col = smaller(first + i * kStep, width - kPack);
      // This is x's last use, so it should make room in L2 for the rows that other blocks still need.
      words[i] = __ldcs(reinterpret_cast<const uint4*>(norm.x.at<BFloat16>(row, col)));
      weights[i] = *reinterpret_cast<const uint4*>(norm.weight.at<BFloat16>(0, col));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      auto y = unpack(words[i]);
      const auto weight = unpack(weights[i]);
#pragma unroll
      for (int j = 0; j < kPack; ++j) y[j] = y[j] * rstd * (norm.offset + weight[j]);
      if (first + i * kStep < width) TunedAccess::store(norm.y, row, first + i * kStep, y);
    }
  }
}

template <int kSlices, bool kMasked>
__global__ void __launch_bounds__(kThreads, 1) lora_norm_down(const __grid_constant__ Arguments op) {
  __shared__ Shared shared;
  const NormForward& norm = op.norm;
  const int64_t top = int64_t{blockIdx.x} * op.block_rows;
  const Matrix x = norm.x.block(top, 0, smaller<int64_t>(op.block_rows, norm.x.rows - top), norm.x.cols);
  const int64_t row = top + thread_row();
  wait_for_previous_kernel();
  if constexpr (kMasked) {
    if (const int i = thread_in_row(); i < kSlices)
      shared.row_keys[i][thread_row()] =
          DropoutMask::row_key(op.slices[i].dropout > 0 ? *op.slices[i].seed : 0, row);
    __syncthreads();
  }

  SliceSums sums[kSlices] = {};
  multiply<kSlices, kMasked>(sums, op, x, shared);
  float h[kSlices];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) h[i] = sum_over_warps(sums[i], shared);
  const float squares = WarpTeam::sum(shared.squares[thread_in_row()][thread_row()], kWarps);
  const float rstd = inverse_sqrt(squares / static_cast<float>(x.cols) + norm.eps);
  if (thread_row() >= x.rows) return;

  if (thread_in_row() == 0) norm.moments[row] = {0.0F, rstd};
#pragma unroll
  for (int i = 0; i < kSlices; ++i) {
    const Slice& slice = op.slices[i];
    if (thread_in_row() < slice.h.cols)
      *slice.h.at<BFloat16>(row, thread_in_row()) = narrow<BFloat16>(h[i] * rstd * slice.scale);
  }
  normalize_row(norm, row, rstd);
}

template <bool kMasked>
auto kernel_for(int slices) {
  static_assert(kMaxSlices == 3);
  return slices == 1   ? lora_norm_down<1, kMasked>
         : slices == 2 ? lora_norm_down<2, kMasked>
                       : lora_norm_down<3, kMasked>;
}

}  // namespace

bool is_worth_fusing(const LoraNormDown& op, const Gpu& gpu) {
  const NormForward& norm = op.norm;
  int64_t slices = 0;
  for (const LoraAdapter& adapter : op.adapters) slices += ceil_div(adapter.rank(), kLoraSlice);
  const bool is_plain_rms =
      !norm.centered && !norm.bias.present() && !norm.delta.present() && norm.fp8_data == nullptr;
  return is_plain_rms && slices <= kMaxSlices && norm.x.rows >= kMinRows * gpu.multiprocessors &&
         all_bf16({norm.x, norm.weight, norm.y}) && all_aligned({norm.x, norm.weight, norm.y}, kWarpStepK) &&
         norm.x.stride < INT_MAX / kRows;
}

void run(const LoraNormDown& op, const Gpu& gpu) {
  // The blocks share the rows evenly, in whole waves.
  const int64_t rows = op.norm.x.rows;
  const int64_t blocks = round_up(ceil_div(rows, kRows), gpu.multiprocessors);
  Arguments arguments{.norm = op.norm, .block_rows = static_cast<int>(ceil_div(rows, blocks))};
  int slices = 0;
  bool has_dropout = false;
  for (const LoraAdapter& adapter : op.adapters) {
    has_dropout = has_dropout || adapter.dropout > 0;
    for (int64_t first = 0; first < adapter.rank(); first += kLoraSlice) {
      const int64_t ranks = smaller<int64_t>(kLoraSlice, adapter.rank() - first);
      arguments.slices[slices++] = {adapter.a.block(first, 0, ranks, adapter.a.cols),
                                    adapter.part_of_h(op.h).block(0, first, rows, ranks), adapter.scale,
                                    adapter.dropout, adapter.seed};
    }
  }
  launch(gpu, has_dropout ? kernel_for<true>(slices) : kernel_for<false>(slices),
         {.blocks = dim3(ceil_div(rows, arguments.block_rows)),
          .threads = kThreads,
          .programmatic_launch = true},
         arguments);
}

}  // namespace tigon
