// Attention in fp32 on a GPU. A warp owns one head of one token and loops over that token's sequence.
#include "core/launch.cuh"
#include "kernels/attention/attention.h"

namespace tigon {
namespace {

// One head of one token, spread over the lanes of a warp.
struct HeadVector {
  static constexpr int kPerLane = kMaxHeadDim / kWarpSize;
  float values[kPerLane] = {};

  static __device__ HeadVector load(const Matrix& matrix, int64_t token, int64_t head, int head_dim) {
    HeadVector result;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int col = i * kWarpSize + WarpTeam::lane();
      if (col < head_dim) result.values[i] = *matrix.at<float>(token, head * head_dim + col);
    }
    return result;
  }

  __device__ void store(const Matrix& matrix, int64_t token, int64_t head, int head_dim,
                        float factor = 1.0F) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int col = i * kWarpSize + WarpTeam::lane();
      if (col < head_dim) *matrix.at<float>(token, head * head_dim + col) = factor * values[i];
    }
  }

  __device__ float dot(const HeadVector& other) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sum += values[i] * other.values[i];
    return WarpTeam::sum(sum);
  }

  __device__ void add(float factor, const HeadVector& other, float rescale = 1.0F) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = rescale * values[i] + factor * other.values[i];
  }
};

// Finds the sequence that has this row of q or of k by binary search in their offsets.
__device__ Sequence sequence_of(const Attention& op, const int32_t* offsets, int64_t row) {
  int64_t low = 0;
  for (int64_t high = op.num_seqs; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (offsets[middle] <= row ? low : high) = middle;
  }
  return op.sequence(low);
}

struct RowRange {
  int64_t begin;
  int64_t end;
};

__device__ RowRange keys_seen_by(const Attention& op, int64_t query) {
  const Sequence seq = sequence_of(op, op.query_offsets(), query);
  return {seq.start, seq.start + (op.causal ? query - seq.query_start + 1 : seq.length)};
}

__device__ RowRange queries_that_see(const Attention& op, int64_t key) {
  const Sequence seq = sequence_of(op, op.cu_seqlens, key);
  const int64_t first = op.causal ? larger<int64_t>(key - seq.start, seq.prefix) : seq.prefix;
  return {seq.query_start + first, seq.query_start + seq.length};
}

struct AttentionForwardRow {
  Attention op;

  __device__ void operator()(WarpTeam team, int64_t index) const {
    const int64_t head = index / op.q.rows;
    const int64_t token = index % op.q.rows;
    const int64_t kv_head = head / (op.heads() / op.kv_heads());
    const RowRange keys = keys_seen_by(op, token);
    const HeadVector q = HeadVector::load(op.q, token, head, op.head_dim);
    HeadVector out;
    float max = -INFINITY;
    float sum = 0.0F;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const float score = op.scale * q.dot(HeadVector::load(op.k, key, kv_head, op.head_dim));
      const float next_max = fmaxf(max, score);
      const float rescale = expf(max - next_max);
      const float p = expf(score - next_max);
      out.add(p, HeadVector::load(op.v, key, kv_head, op.head_dim), rescale);
      sum = sum * rescale + p;
      max = next_max;
    }
    out.store(op.out, token, head, op.head_dim, 1.0F / sum);
    if (team.lane() == 0) op.lse[index] = max + logf(sum);
  }
};

// The values of one query that the backward pass needs for every key.
struct Query {
  HeadVector q;
  HeadVector grad_out;
  float lse;
  float delta;

  __device__ Query(const AttentionBackward& op, int64_t token, int64_t head)
      : q(HeadVector::load(op.forward.q, token, head, op.forward.head_dim)),
        grad_out(HeadVector::load(op.grad_out, token, head, op.forward.head_dim)),
        lse(op.forward.lse[head * op.forward.q.rows + token]),
        delta(grad_out.dot(HeadVector::load(op.forward.out, token, head, op.forward.head_dim))) {}

  __device__ float probability(const HeadVector& k, float scale) const {
    return expf(scale * q.dot(k) - lse);
  }
  __device__ float grad_probability(const HeadVector& v) const { return grad_out.dot(v) - delta; }
};

struct AttentionGradQRow {
  AttentionBackward op;

  __device__ void operator()(WarpTeam /*team*/, int64_t index) const {
    const Attention& forward = op.forward;
    const int head_dim = forward.head_dim;
    const int64_t head = index / forward.q.rows;
    const int64_t token = index % forward.q.rows;
    const int64_t kv_head = head / (forward.heads() / forward.kv_heads());
    const RowRange keys = keys_seen_by(forward, token);
    const Query query(op, token, head);
    HeadVector grad_q;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const HeadVector k = HeadVector::load(forward.k, key, kv_head, head_dim);
      grad_q.add(query.probability(k, forward.scale) *
                     query.grad_probability(HeadVector::load(forward.v, key, kv_head, head_dim)),
                 k);
    }
    grad_q.store(op.grad_q, token, head, head_dim, forward.scale);
  }
};

struct AttentionGradKvRow {
  AttentionBackward op;

  __device__ void operator()(WarpTeam /*team*/, int64_t index) const {
    const Attention& forward = op.forward;
    const int head_dim = forward.head_dim;
    const int64_t kv_head = index / forward.k.rows;
    const int64_t key = index % forward.k.rows;
    const int64_t group = forward.heads() / forward.kv_heads();
    const RowRange queries = queries_that_see(forward, key);
    const HeadVector k = HeadVector::load(forward.k, key, kv_head, head_dim);
    const HeadVector v = HeadVector::load(forward.v, key, kv_head, head_dim);
    HeadVector grad_k;
    HeadVector grad_v;
    for (int64_t token = queries.begin; token < queries.end; ++token) {
      for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        const Query query(op, token, head);
        const float p = query.probability(k, forward.scale);
        grad_k.add(p * query.grad_probability(v), query.q);
        grad_v.add(p, query.grad_out);
      }
    }
    grad_k.store(op.grad_k, key, kv_head, head_dim, forward.scale);
    grad_v.store(op.grad_v, key, kv_head, head_dim);
  }
};

}  // namespace

void run(const Attention& op, const Gpu& gpu) {
  for_each_row(gpu, op.q.rows * op.heads(), op.head_dim, AttentionForwardRow{op});
}

void run(const AttentionBackward& op, const Gpu& gpu) {
  const Attention& forward = op.forward;
  for_each_row(gpu, forward.q.rows * forward.heads(), forward.head_dim, AttentionGradQRow{op});
  for_each_row(gpu, forward.k.rows * forward.kv_heads(), forward.head_dim, AttentionGradKvRow{op});
}

}  // namespace tigon
