// fp32 attention. A warp owns one head of one token and walks its sample.
#include "core/launch.cuh"
#include "kernels/attention/attention.h"

namespace tigon {
namespace {

struct Head {
  static constexpr int kPerLane = kMaxHeadSize / kWarpSize;
  float values[kPerLane] = {};

  static __device__ Head load(const Matrix& matrix, int64_t token, int64_t head, int size) {
    Head result;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int col = i * kWarpSize + WarpTeam::lane();
      if (col < size) result.values[i] = *matrix.at<float>(token, head * size + col);
    }
    return result;
  }

  __device__ void store(const Matrix& matrix, int64_t token, int64_t head, int size,
                        float factor = 1.0F) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int col = i * kWarpSize + WarpTeam::lane();
      if (col < size) *matrix.at<float>(token, head * size + col) = factor * values[i];
    }
  }

  __device__ float dot(const Head& other) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sum += values[i] * other.values[i];
    return WarpTeam::sum(sum);
  }

  __device__ void add(float factor, const Head& other, float decay = 1.0F) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = decay * values[i] + factor * other.values[i];
  }
};

struct Span {
  int64_t begin;
  int64_t end;
};

__device__ Span sample_of(const Attention& op, int64_t token) {
  int64_t low = 0;
  for (int64_t high = op.samples; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (op.cu_seqlens[middle] <= token ? low : high) = middle;
  }
  return {op.cu_seqlens[low], op.cu_seqlens[low + 1]};
}

struct ForwardRow {
  Attention op;

  __device__ void operator()(WarpTeam team, int64_t index) const {
    const int64_t head = index / op.q.rows;
    const int64_t token = index % op.q.rows;
    const int64_t key_head = head / (op.heads() / op.key_heads());
    const Span sample = sample_of(op, token);
    const Head q = Head::load(op.q, token, head, op.head_size);
    Head out;
    float max = -INFINITY;
    float sum = 0.0F;
    for (int64_t key = sample.begin; key < (op.causal ? token + 1 : sample.end); ++key) {
      const float score = op.scale * q.dot(Head::load(op.k, key, key_head, op.head_size));
      const float next_max = fmaxf(max, score);
      const float decay = expf(max - next_max);
      const float mass = expf(score - next_max);
      out.add(mass, Head::load(op.v, key, key_head, op.head_size), decay);
      sum = sum * decay + mass;
      max = next_max;
    }
    out.store(op.out, token, head, op.head_size, 1.0F / sum);
    if (team.lane() == 0) op.lse[index] = max + logf(sum);
  }
};

// What one query contributes to the gradients, whichever key it meets.
struct Query {
  Head q;
  Head grad_out;
  float lse;
  float along;

  __device__ Query(const AttentionBackward& op, int64_t token, int64_t head)
      : q(Head::load(op.forward.q, token, head, op.forward.head_size)),
        grad_out(Head::load(op.grad_out, token, head, op.forward.head_size)),
        lse(op.forward.lse[head * op.forward.q.rows + token]),
        along(grad_out.dot(Head::load(op.forward.out, token, head, op.forward.head_size))) {}

  __device__ float probability(const Head& k, float scale) const { return expf(scale * q.dot(k) - lse); }
  __device__ float grad_probability(const Head& v) const { return grad_out.dot(v) - along; }
};

struct QueryGradientRow {
  AttentionBackward op;

  __device__ void operator()(WarpTeam /*team*/, int64_t index) const {
    const Attention& forward = op.forward;
    const int size = forward.head_size;
    const int64_t head = index / forward.q.rows;
    const int64_t token = index % forward.q.rows;
    const int64_t key_head = head / (forward.heads() / forward.key_heads());
    const Span sample = sample_of(forward, token);
    const Query query(op, token, head);
    Head grad_q;
    for (int64_t key = sample.begin; key < (forward.causal ? token + 1 : sample.end); ++key) {
      const Head k = Head::load(forward.k, key, key_head, size);
      grad_q.add(query.probability(k, forward.scale) *
                     query.grad_probability(Head::load(forward.v, key, key_head, size)),
                 k);
    }
    grad_q.store(op.grad_q, token, head, size, forward.scale);
  }
};

struct KeyGradientRow {
  AttentionBackward op;

  __device__ void operator()(WarpTeam /*team*/, int64_t index) const {
    const Attention& forward = op.forward;
    const int size = forward.head_size;
    const int64_t key_head = index / forward.q.rows;
    const int64_t key = index % forward.q.rows;
    const int64_t group = forward.heads() / forward.key_heads();
    const Span sample = sample_of(forward, key);
    const Head k = Head::load(forward.k, key, key_head, size);
    const Head v = Head::load(forward.v, key, key_head, size);
    Head grad_k;
    Head grad_v;
    for (int64_t token = forward.causal ? key : sample.begin; token < sample.end; ++token) {
      for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
        const Query query(op, token, head);
        const float p = query.probability(k, forward.scale);
        grad_k.add(p * query.grad_probability(v), query.q);
        grad_v.add(p, query.grad_out);
      }
    }
    grad_k.store(op.grad_k, key, key_head, size, forward.scale);
    grad_v.store(op.grad_v, key, key_head, size);
  }
};

}  // namespace

void run(const Attention& op, const Gpu& gpu) {
  for_each_row(gpu, op.q.rows * op.heads(), op.head_size, ForwardRow{op});
}

void run(const AttentionBackward& op, const Gpu& gpu) {
  const Attention& forward = op.forward;
  for_each_row(gpu, forward.q.rows * forward.heads(), forward.head_size, QueryGradientRow{op});
  for_each_row(gpu, forward.q.rows * forward.key_heads(), forward.head_size, KeyGradientRow{op});
}

}  // namespace tigon
