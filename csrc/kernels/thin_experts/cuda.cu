// A warp streams 32 rows of one expert's matrix through the tensor cores, against up to 32 tokens at a time.
#include <cub/block/block_scan.cuh>

#include "core/access.h"
#include "core/warp_product.cuh"
#include "kernels/thin_experts/thin_experts.h"

namespace tigon {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRuns = 4;  // of each row, in flight at once
constexpr int kTokens = 8;
constexpr int kMostTiles = 4;  // of tokens
constexpr int kMostPairs = 8192;
constexpr int64_t kMostMeanLoad = 16;

// The pairs that chose the block's expert, in order. Returns their number.
__device__ int find_pairs(const ThinExperts& op, uint16_t* found) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage storage;
  const int pairs = op.x.rows * op.top_k;
  const int expert = op.first_expert + blockIdx.y;
  const int each = ceil_div(pairs, kThreads);
  const int first = threadIdx.x * each;
  uint64_t matches = 0;
#pragma unroll 8
  for (int i = 0; i < each; ++i)
    matches |= uint64_t{first + i < pairs && op.chosen[first + i] == expert} << i;
  int place = 0;
  int count = 0;
  Scan(storage).ExclusiveSum(__popcll(matches), place, count);
  for (; matches != 0; matches &= matches - 1) found[place++] = first + __ffsll(matches) - 1;
  __syncthreads();
  return count;
}

// The first product's two tiles of 16 rows are a gate and its up projection. The second's are neighbours.
template <bool kIsFirst, int kTiles>
__device__ void multiply(const ThinExperts& op, const uint16_t* pairs, int count) {
  const Matrix& bank = kIsFirst ? op.gate_up : op.down;
  const Matrix& input = kIsFirst ? op.x : op.activated;
  const int height = bank.rows / op.experts;
  const int apart = kIsFirst ? height / 2 : 16;
  const int own = (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * (kIsFirst ? 16 : 32) + lane_row();
  const BFloat16* weights = bank.at<BFloat16>(int64_t{blockIdx.y} * height + own, 8 * lane_part());
  const BFloat16* tokens[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int pair = pairs[min(tile * kTokens + lane_row(), count - 1)];
    tokens[tile] = input.at<BFloat16>(kIsFirst ? pair / static_cast<int>(op.top_k) : pair, 8 * lane_part());
  }

  TileSums sums[kTiles][2]{};
  for (int start = 0; start < bank.cols; start += kRuns * kRunDepth) {
    uint4 runs[4][kRuns];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        runs[row][run] =
            load_once(weights + (row / 2 * apart + row % 2 * 8) * bank.stride + start + run * kRunDepth);
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 token = load_run(tokens[tile] + start + run * kRunDepth);
        add_runs(sums[tile][0], runs[0][run], runs[1][run], token);
        add_runs(sums[tile][1], runs[2][run], runs[3][run], token);
      }
    }
  }

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = tile * kTokens + 2 * lane_part() + i % 2;
      if (token >= count) continue;
      const int pair = pairs[token];
      const int col = own + i / 2 * 8;
      const BFloat16 first = narrow<BFloat16>(sums[tile][0][i]);
      const BFloat16 second = narrow<BFloat16>(sums[tile][1][i]);
      if constexpr (kIsFirst) {
        const float gate = widen(first);
        *op.activated.at<BFloat16>(pair, col) =
            narrow<BFloat16>(op.weights[pair] * gate * sigmoid(gate) * widen(second));
      } else {
        *op.rows.at<BFloat16>(pair, col) = first;
        *op.rows.at<BFloat16>(pair, col + apart) = second;
      }
    }
  }
}

template <bool kIsFirst>
__global__ void __launch_bounds__(kThreads, 3) thin_product(const __grid_constant__ ThinExperts op) {
  extern __shared__ uint16_t pairs[];
  if (kIsFirst && blockIdx.x == 0) {
    for (int pair = blockIdx.y * kThreads + threadIdx.x; pair < op.x.rows * op.top_k;
         pair += gridDim.y * kThreads) {
      const int64_t expert = op.chosen[pair] - op.first_expert;
      op.row_of_pair[pair] = expert >= 0 && expert < op.experts ? pair : -1;
    }
  }
  const int count = find_pairs(op, pairs);
  for (int done = 0; done < count; done += kMostTiles * kTokens) {
    const int left = count - done;
    if (left <= kTokens) {
      multiply<kIsFirst, 1>(op, pairs + done, left);
    } else if (left <= 2 * kTokens) {
      multiply<kIsFirst, 2>(op, pairs + done, left);
    } else {
      multiply<kIsFirst, kMostTiles>(op, pairs + done, left);
    }
  }
}

}  // namespace

bool suits(const ThinExperts& op, int64_t all_experts) {
  constexpr int64_t kStep = kRuns * kRunDepth;
  const int64_t pairs = op.x.rows * op.top_k;
  return all_bf16({op.x, op.gate_up, op.down}) && all_aligned({op.x, op.gate_up, op.down}, 8) &&
         op.x.cols % kStep == 0 && op.down.cols % kStep == 0 && pairs > 0 &&
         pairs <= smaller<int64_t>(kMostPairs, kMostMeanLoad * all_experts);
}

void run(const ThinExperts& op, const Gpu& gpu) {
  const int64_t shared_bytes = op.x.rows * op.top_k * sizeof(uint16_t);
  launch(gpu, thin_product<true>, {dim3(op.down.cols / (16 * kWarps), op.experts), kThreads, shared_bytes},
         op);
  launch(gpu, thin_product<false>, {dim3(op.x.cols / (32 * kWarps), op.experts), kThreads, shared_bytes}, op);
}

}  // namespace tigon
