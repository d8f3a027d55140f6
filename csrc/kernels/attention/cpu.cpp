// Attention on the CPU. A task covers one KV head of one sequence and the query heads that read it, so no two
// tasks write to the same memory.
#include <algorithm>
#include <vector>

#include "core/access.h"
#include "core/threads.h"
#include "kernels/attention/attention.h"

namespace tigon {
namespace {

// A dense fp32 copy of one head of one sequence, [seqlen, head_dim].
class HeadMatrix {
 public:
  HeadMatrix(int64_t seqlen, int64_t head_dim) : head_dim_(head_dim), values_(seqlen * head_dim) {}
  explicit HeadMatrix(const Matrix& source) : HeadMatrix(source.rows, source.cols) {
    for (int64_t row = 0; row < source.rows; ++row) {
      for (int64_t i = 0; i < head_dim_; ++i) values_[row * head_dim_ + i] = element(source, row, i);
    }
  }

  void store(const Matrix& target) const {
    for (int64_t row = 0; row < target.rows; ++row) {
      for (int64_t i = 0; i < head_dim_; ++i) set_element(target, row, i, values_[row * head_dim_ + i]);
    }
  }

  float dot(int64_t row, const HeadMatrix& other, int64_t other_row) const {
    const float* a = &values_[row * head_dim_];
    const float* b = &other.values_[other_row * head_dim_];
    float sum = 0.0F;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < head_dim_; ++i) sum += a[i] * b[i];
    return sum;
  }

  void add(int64_t row, float factor, const HeadMatrix& other, int64_t other_row) {
    float* a = &values_[row * head_dim_];
    const float* b = &other.values_[other_row * head_dim_];
#pragma omp simd
    for (int64_t i = 0; i < head_dim_; ++i) a[i] += factor * b[i];
  }

 private:
  int64_t head_dim_;
  std::vector<float> values_;
};

struct Task {
  Sequence sequence;
  int64_t kv_head;
  int64_t first_head;
  int64_t end_head;
  int64_t head_dim;

  int64_t queries() const { return sequence.length - sequence.prefix; }
  int64_t first_query_row() const { return sequence.query_start + sequence.prefix; }
  int64_t visible_keys(int64_t query, bool causal) const {
    return causal ? sequence.prefix + query + 1 : sequence.length;
  }

  Matrix query_rows(const Matrix& matrix, int64_t head) const {
    return matrix.block(first_query_row(), head * head_dim, queries(), head_dim);
  }
  Matrix key_rows(const Matrix& matrix) const {
    return matrix.block(sequence.start, kv_head * head_dim, sequence.length, head_dim);
  }
};

template <class Body>
void for_each_task(const Attention& op, const Cpu& cpu, const Body& body) {
  const int64_t group = op.heads() / op.kv_heads();
  // The sequence index varies fastest, so that every thread gets a mix of long and short sequences.
  parallel(cpu, op.num_seqs * op.kv_heads(), op.q.rows * op.q.cols, [&](int64_t index) {
    const int64_t kv_head = index / op.num_seqs;
    body(
        Task{op.sequence(index % op.num_seqs), kv_head, kv_head * group, (kv_head + 1) * group, op.head_dim});
  });
}

}  // namespace

void run(const Attention& op, const Cpu& cpu) {
  for_each_task(op, cpu, [&](const Task& task) {
    const HeadMatrix k(task.key_rows(op.k));
    const HeadMatrix v(task.key_rows(op.v));
    std::vector<float> scores(task.sequence.length);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      const HeadMatrix q(task.query_rows(op.q, head));
      HeadMatrix out(task.queries(), task.head_dim);
      for (int64_t i = 0; i < task.queries(); ++i) {
        const int64_t visible = task.visible_keys(i, op.causal);
        for (int64_t j = 0; j < visible; ++j) scores[j] = op.scale * q.dot(i, k, j);
        const float max = *std::max_element(scores.begin(), scores.begin() + visible);
        double sum = 0;
        for (int64_t j = 0; j < visible; ++j) sum += scores[j] = exponential(scores[j] - max);
        const auto inv_sum = static_cast<float>(1.0 / sum);
        for (int64_t j = 0; j < visible; ++j) out.add(i, scores[j] * inv_sum, v, j);
        op.lse[head * op.q.rows + task.first_query_row() + i] = static_cast<float>(max + std::log(sum));
      }
      out.store(task.query_rows(op.out, head));
    }
  });
}

void run(const AttentionBackward& op, const Cpu& cpu) {
  const Attention& forward = op.forward;
  for_each_task(forward, cpu, [&](const Task& task) {
    const HeadMatrix k(task.key_rows(forward.k));
    const HeadMatrix v(task.key_rows(forward.v));
    HeadMatrix grad_k(task.sequence.length, task.head_dim);
    HeadMatrix grad_v(task.sequence.length, task.head_dim);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      const HeadMatrix q(task.query_rows(forward.q, head));
      const HeadMatrix out(task.query_rows(forward.out, head));
      const HeadMatrix grad_out(task.query_rows(op.grad_out, head));
      HeadMatrix grad_q(task.queries(), task.head_dim);
      for (int64_t i = 0; i < task.queries(); ++i) {
        const float lse = forward.lse[head * forward.q.rows + task.first_query_row() + i];
        const float delta = grad_out.dot(i, out, i);
        for (int64_t j = 0; j < task.visible_keys(i, forward.causal); ++j) {
          const float p = exponential(forward.scale * q.dot(i, k, j) - lse);
          const float grad_score = forward.scale * p * (grad_out.dot(i, v, j) - delta);
          grad_q.add(i, grad_score, k, j);
          grad_k.add(j, grad_score, q, i);
          grad_v.add(j, p, grad_out, i);
        }
      }
      grad_q.store(task.query_rows(op.grad_q, head));
    }
    grad_k.store(task.key_rows(op.grad_k));
    grad_v.store(task.key_rows(op.grad_v));
  });
}

}  // namespace tigon
