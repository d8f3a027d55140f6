// A task is one key head of one sample, with the query heads that read it, so no two tasks write the same
// place.
#include <algorithm>
#include <vector>

#include "core/access.h"
#include "core/threads.h"
#include "kernels/attention/attention.h"

namespace tigon {
namespace {

// One head of one sample, as dense fp32.
class Panel {
 public:
  Panel(int64_t length, int64_t size) : size_(size), values_(length * size) {}
  explicit Panel(const Matrix& source) : Panel(source.rows, source.cols) {
    for (int64_t row = 0; row < source.rows; ++row) {
      for (int64_t i = 0; i < size_; ++i) values_[row * size_ + i] = element(source, row, i);
    }
  }

  void store(const Matrix& target) const {
    for (int64_t row = 0; row < target.rows; ++row) {
      for (int64_t i = 0; i < size_; ++i) set_element(target, row, i, values_[row * size_ + i]);
    }
  }

  float dot(int64_t row, const Panel& other, int64_t other_row) const {
    const float* a = &values_[row * size_];
    const float* b = &other.values_[other_row * size_];
    float sum = 0.0F;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < size_; ++i) sum += a[i] * b[i];
    return sum;
  }

  void add(int64_t row, float factor, const Panel& other, int64_t other_row) {
    float* a = &values_[row * size_];
    const float* b = &other.values_[other_row * size_];
#pragma omp simd
    for (int64_t i = 0; i < size_; ++i) a[i] += factor * b[i];
  }

 private:
  int64_t size_;
  std::vector<float> values_;
};

struct Task {
  int64_t start;
  int64_t length;
  int64_t key_head;
  int64_t first_head;
  int64_t end_head;
  int64_t size;

  Matrix head(const Matrix& matrix, int64_t index) const {
    return matrix.block(start, index * size, length, size);
  }
};

template <class Body>
void for_each_task(const Attention& op, const Cpu& cpu, const Body& body) {
  const int64_t group = op.heads() / op.key_heads();
  // Samples vary fastest, so that every thread's range holds long and short ones alike.
  parallel(cpu, op.samples * op.key_heads(), op.q.rows * op.q.cols, [&](int64_t index) {
    const int32_t* start = op.cu_seqlens + index % op.samples;
    const int64_t key_head = index / op.samples;
    body(Task{start[0], start[1] - start[0], key_head, key_head * group, (key_head + 1) * group,
              op.head_size});
  });
}

}  // namespace

void run(const Attention& op, const Cpu& cpu) {
  for_each_task(op, cpu, [&](const Task& task) {
    const Panel k(task.head(op.k, task.key_head));
    const Panel v(task.head(op.v, task.key_head));
    std::vector<float> scores(task.length);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      const Panel q(task.head(op.q, head));
      Panel out(task.length, task.size);
      for (int64_t i = 0; i < task.length; ++i) {
        const int64_t visible = op.causal ? i + 1 : task.length;
        for (int64_t j = 0; j < visible; ++j) scores[j] = op.scale * q.dot(i, k, j);
        const float max = *std::max_element(scores.begin(), scores.begin() + visible);
        double sum = 0;
        for (int64_t j = 0; j < visible; ++j) sum += scores[j] = exponential(scores[j] - max);
        const auto share = static_cast<float>(1.0 / sum);
        for (int64_t j = 0; j < visible; ++j) out.add(i, scores[j] * share, v, j);
        op.lse[head * op.q.rows + task.start + i] = static_cast<float>(max + std::log(sum));
      }
      out.store(task.head(op.out, head));
    }
  });
}

void run(const AttentionBackward& op, const Cpu& cpu) {
  const Attention& forward = op.forward;
  for_each_task(forward, cpu, [&](const Task& task) {
    const Panel k(task.head(forward.k, task.key_head));
    const Panel v(task.head(forward.v, task.key_head));
    Panel grad_k(task.length, task.size);
    Panel grad_v(task.length, task.size);
    for (int64_t head = task.first_head; head < task.end_head; ++head) {
      const Panel q(task.head(forward.q, head));
      const Panel out(task.head(forward.out, head));
      const Panel grad_out(task.head(op.grad_out, head));
      Panel grad_q(task.length, task.size);
      for (int64_t i = 0; i < task.length; ++i) {
        const float lse = forward.lse[head * forward.q.rows + task.start + i];
        const float along = grad_out.dot(i, out, i);
        for (int64_t j = 0; j < (forward.causal ? i + 1 : task.length); ++j) {
          const float p = exponential(forward.scale * q.dot(i, k, j) - lse);
          const float grad_score = forward.scale * p * (grad_out.dot(i, v, j) - along);
          grad_q.add(i, grad_score, k, j);
          grad_k.add(j, grad_score, q, i);
          grad_v.add(j, p, grad_out, i);
        }
      }
      grad_q.store(task.head(op.grad_q, head));
    }
    grad_k.store(task.head(op.grad_k, task.key_head));
    grad_v.store(task.head(op.grad_v, task.key_head));
  });
}

}  // namespace tigon
