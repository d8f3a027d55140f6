// Decode attention on tensor cores, for bf16. A warp takes 8 query vectors of one KV head, and tiles of 16
// keys. Both GEMMs are transposed, so that the few queries fall on the MMA's narrow N dimension:
//   scores[key, query] = K q',   acc[element, query] = V' P
//
// In a row's block, the queries are that row's heads, and the warps take the tiles in turn. In a prompt's
// block, the warps take different heads and rows of a group, and share the same tiles through L1.
#include "core/warp_mma.cuh"
#include "kernels/cached_attention/loops.h"

namespace tigon {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kHeadsPerBlock = 8;
constexpr int kKeysPerTile = 16;
// V is loaded in slices of this many columns, of which the lanes with one g hold 8.
constexpr int kSliceCols = 64;

TIGON_INLINE int blocks_per_kv_head(const CachedAttention& op) {
  return static_cast<int>(ceil_div(op.heads() / op.kv_heads(), kHeadsPerBlock));
}

TIGON_INLINE int warps_per_group(const CachedAttention& op) {
  return static_cast<int>(ceil_div(op.group_size * (op.heads() / op.kv_heads()), kHeadsPerBlock));
}

// The grid's x dimension begins with this many blocks for prompts, and goes on with those of the rows.
TIGON_INLINE int prompt_blocks(const CachedAttention& op) {
  const int64_t warps = ceil_div(op.q.rows, op.group_size) * warps_per_group(op);
  return static_cast<int>(ceil_div(warps, kMaxWarps)) * op.kv_heads() * op.splits.of_prompt;
}

inline __device__ float* partial_of(const CachedAttention& op, int64_t row, int head, int split) {
  return op.partials + ((row * op.heads() + head) * op.splits.total() + split) * (op.head_dim + 2);
}

// This load may not move ahead of the wait for the previous kernel, as a read-only one could.
inline __device__ uint4 load_through_l1(const BFloat16* address) {
  return *reinterpret_cast<const uint4*>(address);
}

template <class Combine>
__device__ float reduce_over_keys(float value, Combine combine) {
  for (int step = 4; step < kWarpSize; step *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// One warp's online softmax and output accumulators. Lane 4g + t holds heads 2t and 2t + 1.
template <int kHeadDim>
struct OnlineSoftmax {
  // In tile 4s + i, rows g and g + 8 are elements 64s + 8g + 2i and 64s + 8g + 2i + 1.
  MmaAccumulator acc[kHeadDim / 16]{};
  float row_max[2] = {-INFINITY, -INFINITY};
  float row_sum[2] = {};  // over this lane's keys

  // Folds in a tile of scores, and returns its probabilities as the B fragment of the PV GEMM.
  __device__ uint2 update(MmaAccumulator& scores) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float old_max = row_max[head];
      const float lane_max = fmaxf(scores[head], scores[head + 2]);
      row_max[head] =
          fmaxf(old_max, reduce_over_keys(lane_max, [](float a, float b) { return fmaxf(a, b); }));
      const float rescale = exponential(old_max - row_max[head]);
      scores[head] = exponential(scores[head] - row_max[head]);
      scores[head + 2] = exponential(scores[head + 2] - row_max[head]);
      row_sum[head] = row_sum[head] * rescale + scores[head] + scores[head + 2];
#pragma unroll
      for (MmaAccumulator& tile : acc) {
        tile[head] *= rescale;
        tile[head + 2] *= rescale;
      }
    }
    return {transpose_8x8(narrow_pair(scores[0], scores[1])),
            transpose_8x8(narrow_pair(scores[2], scores[3]))};
  }

  // Accumulates V' P for one slice.
  // `values` holds the lane's 8 elements of keys 2t, 2t + 1, 2t + 8 and 2t + 9.
  __device__ void accumulate(int slice, const uint4 (&values)[4], const uint2& probs) {
    constexpr uint32_t kLowHalves = 0x5410;
    constexpr uint32_t kHighHalves = 0x7632;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int key) { return reinterpret_cast<const uint32_t*>(&values[key])[i]; };
      mma_m16n8k16(acc[4 * slice + i],
                   {__byte_perm(pair(0), pair(1), kLowHalves), __byte_perm(pair(0), pair(1), kHighHalves),
                    __byte_perm(pair(2), pair(3), kLowHalves), __byte_perm(pair(2), pair(3), kHighHalves)},
                   probs);
    }
  }

  // Attends to every `step`th tile of keys from `first` on. `address` takes a token below `tokens` and
  // whether its value is wanted. `query` is the vector of this lane's g.
  template <class Address, class Load>
  __device__ __forceinline__ void attend(const BFloat16* query, float scale, int first, int step, int tokens,
                                         const Address& address, const Load& load) {
    uint4 queries[kHeadDim / kWarpStepK];
#pragma unroll
    for (int run = 0; run < kHeadDim / kWarpStepK; ++run)
      queries[run] = load_through_l1(query + run * kWarpStepK + 8 * lane_in_quad());
    for (int first_key = first * kKeysPerTile; first_key < tokens; first_key += step * kKeysPerTile) {
      // Positions past the end repeat the last token, so that their probability of zero meets finite values.
      const auto token = [&](int offset) { return min(first_key + offset, tokens - 1); };
      uint4 keys[2][kHeadDim / kWarpStepK];
      uint4 values[kHeadDim / kSliceCols][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const BFloat16* key = address(token(8 * half + lane_row()), false) + 8 * lane_in_quad();
#pragma unroll
        for (int run = 0; run < kHeadDim / kWarpStepK; ++run) keys[half][run] = load(key + run * kWarpStepK);
      }
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        const BFloat16* value =
            address(token(2 * lane_in_quad() + key % 2 + key / 2 * 8), true) + 8 * lane_row();
#pragma unroll
        for (int slice = 0; slice < kHeadDim / kSliceCols; ++slice)
          values[slice][key] = load(value + slice * kSliceCols);
      }
      MmaAccumulator scores{};
#pragma unroll
      for (int run = 0; run < kHeadDim / kWarpStepK; ++run)
        mma_warp_step(scores, keys[0][run], keys[1][run], queries[run]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[i] = first_key + lane_row() + i / 2 * 8 < tokens ? scale * scores[i] : -INFINITY;
      const uint2 probs = update(scores);
#pragma unroll
      for (int slice = 0; slice < kHeadDim / kSliceCols; ++slice) accumulate(slice, values[slice], probs);
    }
  }

  // Stores the results in the layout of CachedAttention::partials. `result_of` takes the number of a query,
  // and may return null.
  template <class ResultOf>
  __device__ __forceinline__ void store_partial(const ResultOf& result_of) const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float warp_sum = reduce_over_keys(row_sum[head], [](float a, float b) { return a + b; });
      float* result = result_of(2 * lane_in_quad() + head);
      if (result == nullptr) continue;
#pragma unroll
      for (int tile = 0; tile < kHeadDim / 16; ++tile) {
        const int element = tile / 4 * kSliceCols + 8 * lane_row() + tile % 4 * 2;
        *reinterpret_cast<float2*>(result + element) = {acc[tile][head], acc[tile][head + 2]};
      }
      if (lane_row() == 0) *reinterpret_cast<float2*>(result + kHeadDim) = {row_max[head], warp_sum};
    }
  }
};

struct MergedPartials {
  float sum = 0;
  float row_max = -INFINITY;
  float row_sum = 0;

  // Merges one output element over `count` partial results, any of which may have seen no key.
  __device__ MergedPartials(const float* parts, int count, int stride, int head_dim, int element) {
    for (int part = 0; part < count; ++part) row_max = fmaxf(row_max, parts[part * stride + head_dim]);
    for (int part = 0; part < count; ++part) {
      const float* partial = parts + part * stride;
      const float weight = partial[head_dim] == -INFINITY ? 0.0F : exponential(partial[head_dim] - row_max);
      sum += weight * partial[element];
      row_sum += weight * partial[head_dim + 1];
    }
  }

  __device__ void store(const CachedAttention& op, int64_t row, int64_t col) const {
    *op.out.at<BFloat16>(row, col) = narrow<BFloat16>(op.active[row] != 0 ? sum / row_sum : 0.0F);
  }
};

inline __device__ bool attends(const CachedAttention& op, int row) {
  return op.active[row] != 0 && op.range(row).lies_within(op.cache.rows);
}

// A warp's rows nearly always have one prompt. Otherwise it makes a pass for each.
template <int kHeadDim>
__device__ __forceinline__ void attend_to_prompt(const CachedAttention& op, int block) {
  const int kv_head = block % op.kv_heads();
  const int split = block / op.kv_heads() % op.splits.of_prompt;
  const int warp = block / op.kv_heads() / op.splits.of_prompt * kMaxWarps + threadIdx.x / kWarpSize;
  const int gqa_group = op.heads() / op.kv_heads();
  const int group_size = static_cast<int>(op.group_size);
  const int query = warp % warps_per_group(op) * kHeadsPerBlock + lane_row();
  const int wanted_row = warp / warps_per_group(op) * group_size + query / gqa_group;
  const bool has_query = query < group_size * gqa_group && wanted_row < op.q.rows;
  const int row = has_query ? wanted_row : 0;
  const int head = kv_head * gqa_group + query % gqa_group;

  wait_for_previous_kernel();
  const CacheRange range = attends(op, row) ? op.range(row) : CacheRange{};
  for (unsigned pending = __ballot_sync(kAllLanes, has_query); pending != 0;) {
    const int start = __shfl_sync(kAllLanes, range.prompt_start, __ffs(pending) - 1);
    const int length = __shfl_sync(kAllLanes, range.prompt_length, __ffs(pending) - 1);
    const bool is_served = has_query && range.prompt_start == start && range.prompt_length == length;
    pending &= ~__ballot_sync(kAllLanes, is_served);
    const auto address = [&](int token, bool is_value) {
      return op.cache.at<BFloat16>(start + token, is_value * op.k.cols + kv_head * kHeadDim);
    };
    OnlineSoftmax<kHeadDim> softmax;
    softmax.attend(op.q.at<BFloat16>(row, head * kHeadDim), op.scale, split, op.splits.of_prompt, length,
                   address, [](const BFloat16* from) { return load_through_l1(from); });
    const auto own = is_served ? bit_cast<uint64_t>(partial_of(op, row, head, op.splits.of_row + split)) : 0;
    softmax.store_partial(
        [&](int index) { return bit_cast<float*>(__shfl_sync(kAllLanes, own, 4 * index)); });
  }
}

template <int kHeadDim>
__device__ __forceinline__ void attend_in_row(const CachedAttention& op, int block) {
  __shared__ __align__(8) float results[kMaxWarps][kHeadsPerBlock][kHeadDim + 2];
  const int rows = static_cast<int>(op.q.rows);
  const int head_blocks = op.kv_heads() * blocks_per_kv_head(op);
  const int row = block / head_blocks % rows;
  const int split = block / head_blocks / rows;
  const int gqa_group = op.heads() / op.kv_heads();
  const int kv_head = block % head_blocks / blocks_per_kv_head(op);
  const int head_offset = block % blocks_per_kv_head(op) * kHeadsPerBlock;
  const int first_head = kv_head * gqa_group + head_offset;
  const int heads = min(kHeadsPerBlock, gqa_group - head_offset);
  const int warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  const int col = kv_head * kHeadDim;

  wait_for_previous_kernel();
  CacheRange range = op.range(row);
  if (op.splits.of_prompt > 0) range.prompt_length = 0;
  const int newest = range.length();
  const int tokens = attends(op, row) ? newest + 1 : 0;
  const auto address = [&](int token, bool is_value) {
    if (token == newest) return (is_value ? op.v : op.k).at<BFloat16>(row, col);
    return op.cache.at<BFloat16>(range.row(token), is_value * op.k.cols + col);
  };
  if (tokens > 0 && head_offset == 0 && split == 0) {
    for (int index = 8 * threadIdx.x; index < 2 * kHeadDim; index += 8 * blockDim.x) {
      const bool is_value = index >= kHeadDim;
      auto* to = op.cache.at<BFloat16>(range.row(newest), is_value * op.k.cols + col + index % kHeadDim);
      *reinterpret_cast<uint4*>(to) = load_through_l1(address(newest, is_value) + index % kHeadDim);
    }
  }

  OnlineSoftmax<kHeadDim> softmax;
  softmax.attend(op.q.at<BFloat16>(row, (first_head + min(lane_row(), heads - 1)) * kHeadDim), op.scale,
                 split * warps + warp, op.splits.of_row * warps, tokens, address,
                 [](const BFloat16* from) { return load_bf16x8_streaming(from); });
  softmax.store_partial([&](int head) { return results[warp][head]; });
  __syncthreads();

  for (int index = threadIdx.x; index < heads * kHeadDim; index += blockDim.x) {
    const int head = index / kHeadDim;
    const int element = index % kHeadDim;
    const MergedPartials merged(results[0][head], warps, kHeadsPerBlock * (kHeadDim + 2), kHeadDim, element);
    if (op.splits.total() == 1) {
      merged.store(op, row, first_head * kHeadDim + index);
      continue;
    }
    float* part = partial_of(op, row, first_head + head, split);
    part[element] = merged.sum;
    if (element == 0) *reinterpret_cast<float2*>(part + kHeadDim) = {merged.row_max, merged.row_sum};
  }
}

template <int kHeadDim>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kHeadDim > 128 ? 2 : 4)
    decode_attention_split_kv(const __grid_constant__ CachedAttention op, int prompt_blocks) {
  const int block = blockIdx.x;
  if (block < prompt_blocks) return attend_to_prompt<kHeadDim>(op, block);
  attend_in_row<kHeadDim>(op, block - prompt_blocks);
}

// A warp merges the splits of one head.
__global__ void __launch_bounds__(kLoopThreads) decode_attention_combine(const CachedAttention op) {
  wait_for_previous_kernel();
  const int item = static_cast<int>(global_thread() / kWarpSize);
  const int row = item / op.heads();
  const int head = item % op.heads();
  if (row >= op.q.rows) return;
  const int head_dim = static_cast<int>(op.head_dim);
  const int splits = op.splits.total();
  const float* parts = partial_of(op, row, head, 0);
  // Lane s holds the weight of split s.
  const int lane = WarpTeam::lane();
  const float2 stats = lane < splits
                           ? *reinterpret_cast<const float2*>(parts + lane * (head_dim + 2) + head_dim)
                           : float2{-INFINITY, 0.0F};
  const float row_max = WarpTeam::max(stats.x);
  const float weight = stats.x == -INFINITY ? 0.0F : exponential(stats.x - row_max);
  const float row_sum = WarpTeam::sum(weight * stats.y);
  const bool is_active = op.active[row] != 0;
  for (int element = 2 * lane; element < head_dim; element += 2 * kWarpSize) {
    float2 sum{};
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
      const float2 part = *reinterpret_cast<const float2*>(parts + split * (head_dim + 2) + element);
      const float factor = __shfl_sync(kAllLanes, weight, split);
      sum = {sum.x + factor * part.x, sum.y + factor * part.y};
    }
    *reinterpret_cast<uint32_t*>(op.out.at<BFloat16>(row, head * head_dim + element)) =
        is_active ? narrow_pair(sum.x / row_sum, sum.y / row_sum) : 0;
  }
}

using Kernel = void (*)(CachedAttention, int);

Kernel tensor_core_kernel(const CachedAttention& op) {
  if (!all_bf16({op.q, op.k, op.v, op.cache, op.out}) ||
      !all_aligned({op.q, op.k, op.v, op.cache, op.out}, 8))
    return nullptr;
  if (op.head_dim == 64) return decode_attention_split_kv<64>;
  if (op.head_dim == 128) return decode_attention_split_kv<128>;
  return op.head_dim == 256 ? decode_attention_split_kv<256> : nullptr;
}

int64_t row_blocks(const CachedAttention& op) {
  return op.q.rows * op.kv_heads() * blocks_per_kv_head(op) * op.splits.of_row;
}

// Returns how many warps the GPU holds at once.
int64_t resident_warps(const CachedAttention& op, const Gpu& gpu) {
  return (op.head_dim > 128 ? 2 : 4) * kMaxWarps * gpu.multiprocessors;
}

}  // namespace

KvSplits splits_for(const CachedAttention& op, MaxLengths lengths, const Gpu& gpu) {
  // With fewer repeated reads of prompt keys, they come from L2 faster than splits can be combined.
  constexpr int64_t kMinRepeatedKeys = 65536;
  constexpr int64_t kMinPromptTilesPerWarp = 8;
  if (tensor_core_kernel(op) == nullptr || op.q.rows == 0) return {};
  // The combining warp has a lane for each split of both kinds.
  const auto splits = [](int64_t wanted, int64_t tiles, int64_t lanes) {
    return static_cast<int>(std::clamp<int64_t>(smaller(wanted, tiles), 1, lanes));
  };
  KvSplits result;
  const int64_t groups = ceil_div(op.q.rows, op.group_size);
  if ((op.q.rows - groups) * lengths.prompt >= kMinRepeatedKeys) {
    const int64_t warps = groups * warps_per_group(op) * op.kv_heads();
    result.of_prompt = splits(resident_warps(op, gpu) / warps,
                              lengths.prompt / (kMinPromptTilesPerWarp * kKeysPerTile), kWarpSize / 2);
    lengths.sequence -= lengths.prompt;
  }
  result.of_row = splits(ceil_div(2 * gpu.multiprocessors, row_blocks(op)),
                         lengths.sequence / (kMaxWarps * kKeysPerTile), kWarpSize - result.of_prompt);
  return result;
}

void run(const CachedAttention& op, const Gpu& gpu) {
  const Kernel kernel = tensor_core_kernel(op);
  if (kernel == nullptr) return run_loops(op, gpu);
  if (op.q.rows == 0) return;
  // A second wave of blocks would be too thin to saturate the memory, so blocks shrink until all are
  // resident.
  const int64_t fitting = std::clamp<int64_t>(resident_warps(op, gpu) / row_blocks(op), 1, kMaxWarps);
  const int64_t warps = op.splits.of_prompt > 0 ? kMaxWarps : fitting;
  // Blocks that started early would inherit a GEMM's division of shared memory and L1, and prompts need L1.
  launch(gpu, kernel,
         {.blocks = dim3(prompt_blocks(op) + row_blocks(op)),
          .threads = dim3(warps * kWarpSize),
          .programmatic_launch = op.splits.of_prompt == 0},
         op, prompt_blocks(op));
  if (op.splits.total() > 1)
    launch(gpu, decode_attention_combine, loop_grid(op.q.rows * op.heads() * kWarpSize), op);
}

}  // namespace tigon
