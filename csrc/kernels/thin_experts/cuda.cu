// A warp streams 32 rows of one expert's matrix through the tensor cores, against up to 32 tokens at a time.
#include <cub/block/block_scan.cuh>

#include "core/access.h"
#include "core/warp_mma.cuh"
#include "kernels/dispatch/dispatch.h"
#include "kernels/thin_experts/thin_experts.h"

namespace tigon {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRuns = 4;  // of each row, in flight at once
constexpr int kTokens = 8;
constexpr int kMostTiles = 4;  // of tokens
constexpr int kBlocksPerMultiprocessor = 3;
constexpr int64_t kMostMeanLoad = 16;
static_assert(kMostTiles * kTokens == kThinTaskPairs);

// A pair's result does not depend on its neighbours, so their order within an expert is left to chance.
__global__ void __launch_bounds__(kMaxLocalExperts) list_tasks(const ThinExperts op) {
  using Scan = cub::BlockScan<int, kMaxLocalExperts>;
  __shared__ Scan::TempStorage storage;
  __shared__ int next[kMaxLocalExperts];
  const int expert = threadIdx.x;
  const auto for_own_pairs = [&](const auto& body) {
    for (int pair = threadIdx.x; pair < op.pairs(); pair += kMaxLocalExperts) {
      const int64_t chosen = op.chosen[pair] - op.first_expert;
      const bool is_here = chosen >= 0 && chosen < op.experts;
      op.row_of_pair[pair] = is_here ? pair : -1;
      if (is_here) body(pair, atomicAdd(&next[chosen], 1));
    }
  };
  next[expert] = 0;
  __syncthreads();
  for_own_pairs([](int, int) {});
  __syncthreads();

  // One scan counts pairs in the low half of a word, and tasks in the high half.
  const int count = next[expert];
  int before = 0;
  int all = 0;
  Scan(storage).ExclusiveSum(count | static_cast<int>(ceil_div(count, kThinTaskPairs)) << 16, before, all);
  const int first = next[expert] = before & 0xffff;
  for (int done = 0; done < count; done += kThinTaskPairs)
    op.tasks[(before >> 16) + done / kThinTaskPairs] = {expert, first + done,
                                                        min(count - done, kThinTaskPairs)};
  if (expert == 0) *op.task_count = all >> 16;
  __syncthreads();
  for_own_pairs([&](int pair, int place) { op.sorted_pairs[place] = pair; });
}

// The first product's two tiles of 16 rows are a gate and its up projection. The second's are neighbours.
template <bool kIsFirst, int kTiles>
__device__ void multiply(const ThinExperts& op, const ThinTask& task, int strip) {
  const int32_t* pairs = op.sorted_pairs + task.first;
  const int count = task.count;
  const Matrix& bank = kIsFirst ? op.gate_up : op.down;
  const Matrix& input = kIsFirst ? op.x : op.activated;
  const int height = bank.rows / op.experts;
  const int apart = kIsFirst ? height / 2 : 16;
  const int own = (strip * kWarps + threadIdx.x / kWarpSize) * (kIsFirst ? 16 : 32) + lane_row();
  const BFloat16* weights = bank.at<BFloat16>(int64_t{task.expert} * height + own, 8 * lane_part());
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

// A block's warps take neighbouring rows of one task, so that they share its tokens in L1.
template <bool kIsFirst>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    thin_product(const __grid_constant__ ThinExperts op) {
  const int strips = (kIsFirst ? 2 * op.down.cols : op.x.cols) / (kWarps * 32);
  const int units = *op.task_count * strips;
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const ThinTask task = op.tasks[unit / strips];
    if (task.count <= kTokens) {
      multiply<kIsFirst, 1>(op, task, unit % strips);
    } else if (task.count <= 2 * kTokens) {
      multiply<kIsFirst, 2>(op, task, unit % strips);
    } else {
      multiply<kIsFirst, kMostTiles>(op, task, unit % strips);
    }
  }
}

}  // namespace

bool suits(const ThinExperts& op, int64_t all_experts) {
  constexpr int64_t kStep = kRuns * kRunDepth;
  return all_bf16({op.x, op.gate_up, op.down}) && all_aligned({op.x, op.gate_up, op.down}, 8) &&
         op.x.cols % kStep == 0 && op.down.cols % kStep == 0 && op.pairs() > 0 &&
         op.experts <= kMaxLocalExperts &&
         op.pairs() <= kMostMeanLoad * smaller(all_experts, kMaxLocalExperts);
}

void run(const ThinExperts& op, const Gpu& gpu) {
  const Grid grid{dim3(kBlocksPerMultiprocessor * gpu.multiprocessors), kThreads};
  launch(gpu, list_tasks, {1, kMaxLocalExperts}, op);
  launch(gpu, thin_product<true>, grid, op);
  launch(gpu, thin_product<false>, grid, op);
}

}  // namespace tigon
