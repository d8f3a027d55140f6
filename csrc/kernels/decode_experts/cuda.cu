// Each warp streams 32 rows of one expert's weights through the tensor cores, against up to 32 tokens at a
// time.
#include <cub/block/block_scan.cuh>

#include "core/access.h"
#include "core/warp_mma.cuh"
#include "kernels/decode_experts/decode_experts.h"
#include "kernels/expert_sort/expert_sort.h"

namespace tigon {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLoadsInFlight = 4;  // This many loads of each weight row are in flight at once.
constexpr int kTileTokens = 8;
constexpr int kMaxTokenTiles = 4;  // A work item has at most this many tiles of tokens.
constexpr int kBlocksPerMultiprocessor = 3;
constexpr int64_t kMaxMeanPairsPerExpert = 16;
static_assert(kMaxTokenTiles * kTileTokens == kPairsPerWorkItem);

// A pair's result does not depend on its neighbours, so atomics may order an expert's pairs arbitrarily.
__global__ void __launch_bounds__(kMaxLocalExperts) build_work_items(const DecodeExperts op) {
  using Scan = cub::BlockScan<int, kMaxLocalExperts>;
  __shared__ Scan::TempStorage storage;
  __shared__ int next[kMaxLocalExperts];
  const int expert = threadIdx.x;
  const auto for_local_pairs = [&](const auto& body) {
    for (int pair = threadIdx.x; pair < op.pairs(); pair += kMaxLocalExperts) {
      const int64_t chosen = op.chosen[pair] - op.first_expert;
      const bool is_local = chosen >= 0 && chosen < op.experts;
      op.row_of_pair[pair] = is_local ? pair : -1;
      if (is_local) body(pair, atomicAdd(&next[chosen], 1));
    }
  };
  next[expert] = 0;
  __syncthreads();
  for_local_pairs([](int, int) {});
  __syncthreads();

  // One scan counts pairs in the low half of a word, and work items in the high half.
  const int count = next[expert];
  int before = 0;
  int all = 0;
  Scan(storage).ExclusiveSum(count | static_cast<int>(ceil_div(count, kPairsPerWorkItem)) << 16, before, all);
  const int first = next[expert] = before & 0xffff;
  for (int done = 0; done < count; done += kPairsPerWorkItem)
    op.work_items[(before >> 16) + done / kPairsPerWorkItem] = {expert, first + done,
                                                                min(count - done, kPairsPerWorkItem)};
  if (expert == 0) *op.work_item_count = all >> 16;
  __syncthreads();
  for_local_pairs([&](int pair, int position) { op.sorted_pairs[position] = pair; });
}

// A warp computes two tiles of 16 weight rows. In the gate_up GEMM they are a gate and its up projection, and
// in the down GEMM they are adjacent.
template <bool kIsGateUp, int kTiles>
__device__ void compute_strip(const DecodeExperts& op, const ExpertWorkItem& item, int strip) {
  const int32_t* pairs = op.sorted_pairs + item.first;
  const int count = item.count;
  const Matrix& expert_weights = kIsGateUp ? op.gate_up : op.down;
  const Matrix& input = kIsGateUp ? op.x : op.activated;
  const int height = expert_weights.rows / op.experts;
  const int tile_distance = kIsGateUp ? height / 2 : 16;
  const int weight_row = (strip * kWarps + threadIdx.x / kWarpSize) * (kIsGateUp ? 16 : 32) + lane_row();
  const BFloat16* weights =
      expert_weights.at<BFloat16>(int64_t{item.expert} * height + weight_row, 8 * lane_in_quad());
  const BFloat16* tokens[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int pair = pairs[min(tile * kTileTokens + lane_row(), count - 1)];
    tokens[tile] =
        input.at<BFloat16>(kIsGateUp ? pair / static_cast<int>(op.top_k) : pair, 8 * lane_in_quad());
  }

  MmaAccumulator accumulators[kTiles][2]{};
  for (int start = 0; start < expert_weights.cols; start += kLoadsInFlight * kWarpStepK) {
    uint4 fragments[4][kLoadsInFlight];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int step = 0; step < kLoadsInFlight; ++step)
        fragments[row][step] =
            load_bf16x8_streaming(weights + (row / 2 * tile_distance + row % 2 * 8) * expert_weights.stride +
                                  start + step * kWarpStepK);
    }
#pragma unroll
    for (int step = 0; step < kLoadsInFlight; ++step) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 token = load_bf16x8(tokens[tile] + start + step * kWarpStepK);
        mma_warp_step(accumulators[tile][0], fragments[0][step], fragments[1][step], token);
        mma_warp_step(accumulators[tile][1], fragments[2][step], fragments[3][step], token);
      }
    }
  }

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = tile * kTileTokens + 2 * lane_in_quad() + i % 2;
      if (token >= count) continue;
      const int pair = pairs[token];
      const int col = weight_row + i / 2 * 8;
      const BFloat16 first = narrow<BFloat16>(accumulators[tile][0][i]);
      const BFloat16 second = narrow<BFloat16>(accumulators[tile][1][i]);
      if constexpr (kIsGateUp) {
        const float gate = widen(first);
        *op.activated.at<BFloat16>(pair, col) =
            narrow<BFloat16>(op.weights[pair] * gate * sigmoid(gate) * widen(second));
      } else {
        *op.rows.at<BFloat16>(pair, col) = first;
        *op.rows.at<BFloat16>(pair, col + tile_distance) = second;
      }
    }
  }
}

// A block's warps take adjacent weight rows of one work item, so that they share its tokens in L1.
template <bool kIsGateUp>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    decode_expert_gemm(const __grid_constant__ DecodeExperts op) {
  const int strips = (kIsGateUp ? 2 * op.down.cols : op.x.cols) / (kWarps * 32);
  const int units = *op.work_item_count * strips;
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const ExpertWorkItem item = op.work_items[unit / strips];
    if (item.count <= kTileTokens) {
      compute_strip<kIsGateUp, 1>(op, item, unit % strips);
    } else if (item.count <= 2 * kTileTokens) {
      compute_strip<kIsGateUp, 2>(op, item, unit % strips);
    } else {
      compute_strip<kIsGateUp, kMaxTokenTiles>(op, item, unit % strips);
    }
  }
}

}  // namespace

bool prefers_decode_kernel(const DecodeExperts& op, int64_t all_experts) {
  constexpr int64_t kStep = kLoadsInFlight * kWarpStepK;
  return all_bf16({op.x, op.gate_up, op.down}) && all_aligned({op.x, op.gate_up, op.down}, 8) &&
         op.x.cols % kStep == 0 && op.down.cols % kStep == 0 && op.pairs() > 0 &&
         op.experts <= kMaxLocalExperts &&
         op.pairs() <= kMaxMeanPairsPerExpert * smaller(all_experts, kMaxLocalExperts);
}

void run(const DecodeExperts& op, const Gpu& gpu) {
  const Grid grid{dim3(kBlocksPerMultiprocessor * gpu.multiprocessors), kThreads};
  launch(gpu, build_work_items, {1, kMaxLocalExperts}, op);
  launch(gpu, decode_expert_gemm<true>, grid, op);
  launch(gpu, decode_expert_gemm<false>, grid, op);
}

}  // namespace tigon
