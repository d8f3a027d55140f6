// Decode attention on tensor cores, for bf16. A thread block takes one row and up to 8 query heads of one KV
// head, and its warps take tiles of 16 keys in turn. Both GEMMs are transposed, so that the few heads fall on
// the MMA's narrow N dimension:
//   scores[key, head] = K q',   acc[element, head] = V' P
#include "core/warp_mma.cuh"
#include "kernels/cached_attention/loops.h"

namespace tigon {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kHeadsPerBlock = 8;
constexpr int kKeysPerTile = 16;
// V is loaded in slices of this many columns, of which the lanes with one g hold 8.
constexpr int kSliceCols = 64;

TIGON_INLINE int blocks_per_kv_head(const CachedAttention& op) {
  return static_cast<int>(ceil_div(op.heads() / op.kv_heads(), kHeadsPerBlock));
}

inline __device__ uint32_t transpose_8x8(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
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

  // Stores the warp's results in the layout of CachedAttention::partials.
  __device__ void store_partial(float (&results)[kHeadsPerBlock][kHeadDim + 2]) const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float* head_result = results[2 * lane_in_quad() + head];
#pragma unroll
      for (int tile = 0; tile < kHeadDim / 16; ++tile) {
        const int element = tile / 4 * kSliceCols + 8 * lane_row() + tile % 4 * 2;
        *reinterpret_cast<float2*>(head_result + element) = {acc[tile][head], acc[tile][head + 2]};
      }
      const float warp_sum = reduce_over_keys(row_sum[head], [](float a, float b) { return a + b; });
      if (lane_row() == 0) *reinterpret_cast<float2*>(head_result + kHeadDim) = {row_max[head], warp_sum};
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

template <int kHeadDim>
__global__ void __launch_bounds__(kThreads) decode_attention_split_kv(const CachedAttention op) {
  __shared__ __align__(8) float results[kWarps][kHeadsPerBlock][kHeadDim + 2];
  const int row = blockIdx.x;
  const int group = op.heads() / op.kv_heads();
  const int kv_head = blockIdx.y / blocks_per_kv_head(op);
  const int head_offset = blockIdx.y % blocks_per_kv_head(op) * kHeadsPerBlock;
  const int first_head = kv_head * group + head_offset;
  const int heads = min(kHeadsPerBlock, group - head_offset);
  const int warp = threadIdx.x / kWarpSize;
  const int col = kv_head * kHeadDim;

  const CacheRange range = op.range(row);
  const int newest = range.length();
  const int tokens = op.active[row] != 0 && range.lies_within(op.cache.rows) ? newest + 1 : 0;
  // Positions past the end also read the newest token, so that their probability of zero multiplies finite
  // values.
  const auto address = [&](int token, const Matrix& new_rows, int64_t offset) {
    return token >= newest ? new_rows.at<BFloat16>(row, col)
                           : op.cache.at<BFloat16>(range.row(token), offset + col);
  };
  if (tokens > 0 && head_offset == 0 && blockIdx.z == 0 && threadIdx.x < 2 * kHeadDim / 8) {
    const bool is_value = threadIdx.x >= kHeadDim / 8;
    const int element = col + threadIdx.x % (kHeadDim / 8) * 8;
    *reinterpret_cast<uint4*>(op.cache.at<BFloat16>(range.row(newest), is_value * op.k.cols + element)) =
        load_bf16x8(is_value ? op.v.at<BFloat16>(row, element) : op.k.at<BFloat16>(row, element));
  }

  uint4 query[kHeadDim / kWarpStepK];
  const BFloat16* own_query = op.q.at<BFloat16>(row, (first_head + min(lane_row(), heads - 1)) * kHeadDim);
#pragma unroll
  for (int run = 0; run < kHeadDim / kWarpStepK; ++run)
    query[run] = load_bf16x8(own_query + run * kWarpStepK + 8 * lane_in_quad());

  OnlineSoftmax<kHeadDim> softmax;
  for (int first_key = (blockIdx.z * kWarps + warp) * kKeysPerTile; first_key < tokens;
       first_key += gridDim.z * kWarps * kKeysPerTile) {
    uint4 keys[2][kHeadDim / kWarpStepK];
    uint4 values[kHeadDim / kSliceCols][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const BFloat16* key = address(first_key + 8 * half + lane_row(), op.k, 0) + 8 * lane_in_quad();
#pragma unroll
      for (int run = 0; run < kHeadDim / kWarpStepK; ++run)
        keys[half][run] = load_bf16x8_streaming(key + run * kWarpStepK);
    }
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const int token = first_key + 2 * lane_in_quad() + key % 2 + key / 2 * 8;
      const BFloat16* value = address(token, op.v, op.k.cols) + 8 * lane_row();
#pragma unroll
      for (int slice = 0; slice < kHeadDim / kSliceCols; ++slice)
        values[slice][key] = load_bf16x8_streaming(value + slice * kSliceCols);
    }
    MmaAccumulator scores{};
#pragma unroll
    for (int run = 0; run < kHeadDim / kWarpStepK; ++run)
      mma_warp_step(scores, keys[0][run], keys[1][run], query[run]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] = first_key + lane_row() + i / 2 * 8 < tokens ? op.scale * scores[i] : -INFINITY;
    const uint2 probs = softmax.update(scores);
#pragma unroll
    for (int slice = 0; slice < kHeadDim / kSliceCols; ++slice)
      softmax.accumulate(slice, values[slice], probs);
  }
  softmax.store_partial(results[warp]);
  __syncthreads();

  for (int index = threadIdx.x; index < heads * kHeadDim; index += kThreads) {
    const int head = index / kHeadDim;
    const int element = index % kHeadDim;
    const MergedPartials merged(results[0][head], kWarps, kHeadsPerBlock * (kHeadDim + 2), kHeadDim, element);
    if (op.splits == 1) {
      merged.store(op, row, first_head * kHeadDim + index);
      continue;
    }
    float* part = op.partials +
                  ((int64_t{row} * op.heads() + first_head + head) * op.splits + blockIdx.z) * (kHeadDim + 2);
    part[element] = merged.sum;
    if (element == 0) *reinterpret_cast<float2*>(part + kHeadDim) = {merged.row_max, merged.row_sum};
  }
}

__global__ void decode_attention_combine(const CachedAttention op) {
  const int head_dim = blockDim.x;
  const float* parts =
      op.partials + (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * op.splits * (head_dim + 2);
  MergedPartials(parts, op.splits, head_dim + 2, head_dim, threadIdx.x)
      .store(op, blockIdx.x, blockIdx.y * head_dim + threadIdx.x);
}

using Kernel = void (*)(CachedAttention);

Kernel tensor_core_kernel(const CachedAttention& op) {
  if (!all_bf16({op.q, op.k, op.v, op.cache, op.out}) || !all_aligned({op.q, op.k, op.v, op.cache}, 8))
    return nullptr;
  if (op.head_dim == 64) return decode_attention_split_kv<64>;
  if (op.head_dim == 128) return decode_attention_split_kv<128>;
  return op.head_dim == 256 ? decode_attention_split_kv<256> : nullptr;
}

}  // namespace

int64_t num_splits_for(const CachedAttention& op, int64_t max_seqlen, const Gpu& gpu) {
  constexpr int64_t kBlocksPerMultiprocessor = 2;
  constexpr int64_t kMinKeysPerSplit = 4 * kWarps * kKeysPerTile;
  if (tensor_core_kernel(op) == nullptr || op.q.rows == 0) return 1;
  const int64_t blocks = op.q.rows * op.kv_heads() * blocks_per_kv_head(op);
  return larger<int64_t>(1, smaller(ceil_div(kBlocksPerMultiprocessor * gpu.multiprocessors, blocks),
                                    max_seqlen / kMinKeysPerSplit));
}

void run(const CachedAttention& op, const Gpu& gpu) {
  const Kernel kernel = tensor_core_kernel(op);
  if (kernel == nullptr) return run_loops(op, gpu);
  launch(gpu, kernel, {dim3(op.q.rows, op.kv_heads() * blocks_per_kv_head(op), op.splits), kThreads}, op);
  if (op.splits > 1)
    launch(gpu, decode_attention_combine, {dim3(op.q.rows, op.heads()), dim3(op.head_dim)}, op);
}

}  // namespace tigon
