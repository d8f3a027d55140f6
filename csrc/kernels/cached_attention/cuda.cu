// In bf16, a block takes one row and up to 8 query heads of one key head, and its warps take turns with tiles
// of 16 keys. Both products are transposed, so that the few heads are the tensor cores' narrow side:
//   scores[key, head] = K q',   sums[element, head] = V' P
#include "core/warp_mma.cuh"
#include "kernels/cached_attention/loops.h"

namespace tigon {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kHeads = 8;
constexpr int kKeys = 16;
constexpr int kStretch = 64;  // elements of a value, of which the lanes with one g hold 8

TIGON_INLINE int blocks_for_each_key_head(const CachedAttention& op) {
  return static_cast<int>(ceil_div(op.heads() / op.key_heads(), kHeads));
}

inline __device__ uint32_t transposed(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <class Combine>
__device__ float across_keys(float value, Combine combine) {
  for (int step = 4; step < kWarpSize; step *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// One warp's softmax. A lane has heads 2t and 2t + 1.
template <int kSize>
struct Running {
  TileSums sums[kSize / 16]{};  // In tile 4s + i, rows g and g + 8 are elements 64s + 8g + 2i and the next.
  float largest[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  // over this lane's keys

  // Returns the weights as the second product takes them.
  __device__ uint2 weigh(TileSums& scores) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float before = largest[head];
      const float own = fmaxf(scores[head], scores[head + 2]);
      largest[head] = fmaxf(before, across_keys(own, [](float a, float b) { return fmaxf(a, b); }));
      const float fading = exponential(before - largest[head]);
      scores[head] = exponential(scores[head] - largest[head]);
      scores[head + 2] = exponential(scores[head + 2] - largest[head]);
      total[head] = total[head] * fading + scores[head] + scores[head + 2];
#pragma unroll
      for (TileSums& tile : sums) {
        tile[head] *= fading;
        tile[head + 2] *= fading;
      }
    }
    return {transposed(narrow_pair(scores[0], scores[1])), transposed(narrow_pair(scores[2], scores[3]))};
  }

  // `values` are the lane's runs of keys 2t, 2t + 1, 2t + 8 and 2t + 9.
  __device__ void add(int stretch, const uint4 (&values)[4], const uint2& weights) {
    constexpr uint32_t kFirsts = 0x5410;
    constexpr uint32_t kSeconds = 0x7632;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int key) { return reinterpret_cast<const uint32_t*>(&values[key])[i]; };
      mma_tile(sums[4 * stretch + i],
               {__byte_perm(pair(0), pair(1), kFirsts), __byte_perm(pair(0), pair(1), kSeconds),
                __byte_perm(pair(2), pair(3), kFirsts), __byte_perm(pair(2), pair(3), kSeconds)},
               weights);
    }
  }

  // As a split's results are laid out.
  __device__ void leave(float (&results)[kHeads][kSize + 2]) const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float* own = results[2 * lane_part() + head];
#pragma unroll
      for (int tile = 0; tile < kSize / 16; ++tile) {
        const int element = tile / 4 * kStretch + 8 * lane_row() + tile % 4 * 2;
        *reinterpret_cast<float2*>(own + element) = {sums[tile][head], sums[tile][head + 2]};
      }
      const float all = across_keys(total[head], [](float a, float b) { return a + b; });
      if (lane_row() == 0) *reinterpret_cast<float2*>(own + kSize) = {largest[head], all};
    }
  }
};

struct Merged {
  float sum = 0;
  float largest = -INFINITY;
  float total = 0;

  // One element of `count` parts, of which any may have seen no key.
  __device__ Merged(const float* parts, int count, int stride, int size, int element) {
    for (int part = 0; part < count; ++part) largest = fmaxf(largest, parts[part * stride + size]);
    for (int part = 0; part < count; ++part) {
      const float* own = parts + part * stride;
      const float weight = own[size] == -INFINITY ? 0.0F : exponential(own[size] - largest);
      sum += weight * own[element];
      total += weight * own[size + 1];
    }
  }

  __device__ void finish(const CachedAttention& op, int64_t row, int64_t col) const {
    *op.out.at<BFloat16>(row, col) = narrow<BFloat16>(op.live[row] != 0 ? sum / total : 0.0F);
  }
};

template <int kSize>
__global__ void __launch_bounds__(kThreads) attend_tiles(const CachedAttention op) {
  __shared__ __align__(8) float results[kWarps][kHeads][kSize + 2];
  const int row = blockIdx.x;
  const int group = op.heads() / op.key_heads();
  const int key_head = blockIdx.y / blocks_for_each_key_head(op);
  const int before = blockIdx.y % blocks_for_each_key_head(op) * kHeads;
  const int first_head = key_head * group + before;
  const int heads = min(kHeads, group - before);
  const int warp = threadIdx.x / kWarpSize;
  const int col = key_head * kSize;

  const Past past = op.past(row);
  const int newest = past.length();
  const int tokens = op.live[row] != 0 && past.lies_within(op.cache.rows) ? newest + 1 : 0;
  // A place past the end takes the newest token too, so that its weight of zero meets finite values.
  const auto address = [&](int token, const Matrix& fresh, int64_t offset) {
    return token >= newest ? fresh.at<BFloat16>(row, col)
                           : op.cache.at<BFloat16>(past.row(token), offset + col);
  };
  if (tokens > 0 && before == 0 && blockIdx.z == 0 && threadIdx.x < 2 * kSize / 8) {
    const bool is_value = threadIdx.x >= kSize / 8;
    const int element = col + threadIdx.x % (kSize / 8) * 8;
    *reinterpret_cast<uint4*>(op.cache.at<BFloat16>(past.row(newest), is_value * op.k.cols + element)) =
        load_run(is_value ? op.v.at<BFloat16>(row, element) : op.k.at<BFloat16>(row, element));
  }

  uint4 query[kSize / kRunDepth];
  const BFloat16* own_query = op.q.at<BFloat16>(row, (first_head + min(lane_row(), heads - 1)) * kSize);
#pragma unroll
  for (int run = 0; run < kSize / kRunDepth; ++run)
    query[run] = load_run(own_query + run * kRunDepth + 8 * lane_part());

  Running<kSize> running;
  for (int first = (blockIdx.z * kWarps + warp) * kKeys; first < tokens;
       first += gridDim.z * kWarps * kKeys) {
    uint4 keys[2][kSize / kRunDepth];
    uint4 values[kSize / kStretch][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const BFloat16* key = address(first + 8 * half + lane_row(), op.k, 0) + 8 * lane_part();
#pragma unroll
      for (int run = 0; run < kSize / kRunDepth; ++run) keys[half][run] = load_once(key + run * kRunDepth);
    }
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const int token = first + 2 * lane_part() + key % 2 + key / 2 * 8;
      const BFloat16* value = address(token, op.v, op.k.cols) + 8 * lane_row();
#pragma unroll
      for (int stretch = 0; stretch < kSize / kStretch; ++stretch)
        values[stretch][key] = load_once(value + stretch * kStretch);
    }
    TileSums scores{};
#pragma unroll
    for (int run = 0; run < kSize / kRunDepth; ++run)
      add_runs(scores, keys[0][run], keys[1][run], query[run]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[i] = first + lane_row() + i / 2 * 8 < tokens ? op.scale * scores[i] : -INFINITY;
    const uint2 weights = running.weigh(scores);
#pragma unroll
    for (int stretch = 0; stretch < kSize / kStretch; ++stretch)
      running.add(stretch, values[stretch], weights);
  }
  running.leave(results[warp]);
  __syncthreads();

  for (int index = threadIdx.x; index < heads * kSize; index += kThreads) {
    const int head = index / kSize;
    const int element = index % kSize;
    const Merged merged(results[0][head], kWarps, kHeads * (kSize + 2), kSize, element);
    if (op.splits == 1) {
      merged.finish(op, row, first_head * kSize + index);
      continue;
    }
    float* part = op.partials +
                  ((int64_t{row} * op.heads() + first_head + head) * op.splits + blockIdx.z) * (kSize + 2);
    part[element] = merged.sum;
    if (element == 0) *reinterpret_cast<float2*>(part + kSize) = {merged.largest, merged.total};
  }
}

__global__ void merge_splits(const CachedAttention op) {
  const int size = blockDim.x;
  const float* parts = op.partials + (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * op.splits * (size + 2);
  Merged(parts, op.splits, size + 2, size, threadIdx.x)
      .finish(op, blockIdx.x, blockIdx.y * size + threadIdx.x);
}

using Kernel = void (*)(CachedAttention);

Kernel on_tensor_cores(const CachedAttention& op) {
  if (!all_bf16({op.q, op.k, op.v, op.cache, op.out}) || !all_aligned({op.q, op.k, op.v, op.cache}, 8))
    return nullptr;
  if (op.head_size == 64) return attend_tiles<64>;
  if (op.head_size == 128) return attend_tiles<128>;
  return op.head_size == 256 ? attend_tiles<256> : nullptr;
}

}  // namespace

int64_t splits_for(const CachedAttention& op, int64_t max_seqlen, const Gpu& gpu) {
  constexpr int64_t kBlocksPerMultiprocessor = 2;
  constexpr int64_t kFewestKeys = 4 * kWarps * kKeys;
  if (on_tensor_cores(op) == nullptr || op.q.rows == 0) return 1;
  const int64_t blocks = op.q.rows * op.key_heads() * blocks_for_each_key_head(op);
  return larger<int64_t>(
      1, smaller(ceil_div(kBlocksPerMultiprocessor * gpu.multiprocessors, blocks), max_seqlen / kFewestKeys));
}

void run(const CachedAttention& op, const Gpu& gpu) {
  const Kernel kernel = on_tensor_cores(op);
  if (kernel == nullptr) return run_loops(op, gpu);
  launch(gpu, kernel, {dim3(op.q.rows, op.key_heads() * blocks_for_each_key_head(op), op.splits), kThreads},
         op);
  if (op.splits > 1) launch(gpu, merge_splits, {dim3(op.q.rows, op.heads()), dim3(op.head_size)}, op);
}

}  // namespace tigon
