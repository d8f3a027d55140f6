#include <algorithm>
#include <array>

#include "core/access.h"
#include "core/threads.h"
#include "kernels/rotary/table.h"

namespace tigon {
namespace {

using Head = std::array<float, 256>;

// Loads one head, normalizes it to unit RMS if there is a QK-norm, and returns the factor that it applied.
float load_normalized(const Rotation& rotation, int64_t token, int64_t head, Head& x_hat) {
  const int64_t head_dim = rotation.head_dim;
  double squares = 0;
  for (int64_t i = 0; i < head_dim; ++i) {
    x_hat[i] = element(rotation.qk, token, rotation.column_of(head) + i);
    squares += x_hat[i] * x_hat[i];
  }
  if (!rotation.q_weight.present()) return 1.0F;
  const float rstd = inverse_sqrt(static_cast<float>(squares / static_cast<double>(head_dim)) + rotation.eps);
  for (int64_t i = 0; i < head_dim; ++i) x_hat[i] *= rstd;
  return rstd;
}

void apply_weight(const Rotation& rotation, int64_t head, Head& x) {
  const Matrix& weight = head < rotation.q_heads ? rotation.q_weight : rotation.k_weight;
  for (int64_t i = 0; i < weight.cols; ++i) x[i] *= rotation.weight_offset + element(weight, 0, i);
}

// Applies RoPE if `direction` is 1, and its transpose if it is -1.
void rotate(const Matrix& table, int64_t token, float direction, Head& x) {
  const int64_t half = table.cols / 2;
  const auto* angles = table.at<float>(token, 0);
  for (int64_t i = 0; i < half; ++i) {
    const float a = x[i];
    const float sine = direction * angles[half + i];
    x[i] = a * angles[i] - x[half + i] * sine;
    x[half + i] = x[half + i] * angles[i] + a * sine;
  }
}

void backward_head(const RotateBackward& op, int64_t token, int64_t head, float* partial) {
  const Rotation& rotation = op.rotation;
  const int64_t head_dim = rotation.head_dim;
  const bool is_query = head < rotation.q_heads;
  const int64_t first_col = (is_query ? head : head - rotation.q_heads) * head_dim;
  Head grad{};
  for (int64_t i = 0; i < head_dim; ++i)
    grad[i] = element(is_query ? op.grad_q : op.grad_k, token, first_col + i);
  rotate(rotation.table, token, -1.0F, grad);
  if (rotation.q_weight.present()) {
    Head x_hat;
    const float rstd = load_normalized(rotation, token, head, x_hat);
    for (int64_t i = 0; partial != nullptr && i < head_dim; ++i)
      partial[(is_query ? 0 : head_dim) + i] += grad[i] * x_hat[i];
    apply_weight(rotation, head, grad);
    float mean_dot = 0.0F;
    for (int64_t i = 0; i < head_dim; ++i) mean_dot += grad[i] * x_hat[i] / static_cast<float>(head_dim);
    for (int64_t i = 0; i < head_dim; ++i) grad[i] = rstd * (grad[i] - x_hat[i] * mean_dot);
  }
  for (int64_t i = 0; i < head_dim; ++i)
    set_element(op.grad_qk, token, rotation.column_of(head) + i, grad[i]);
}

}  // namespace

void run(const RotaryTable& op, const Cpu& cpu) {
  for_each_pack<1>(cpu, op.table.rows, op.table.cols / 2, RotaryTableEntry{op});
}

void run(const RotateForward& op, const Cpu& cpu) {
  const Rotation& rotation = op.rotation;
  const int64_t head_dim = rotation.head_dim;
  parallel(cpu, op.out.rows, op.out.cols, [&](int64_t token) {
    Head x{};
    for (int64_t head = 0; head < rotation.heads(); ++head) {
      load_normalized(rotation, token, head, x);
      apply_weight(rotation, head, x);
      rotate(rotation.table, token, 1.0F, x);
      for (int64_t i = 0; i < head_dim; ++i) set_element(op.out, token, head * head_dim + i, x[i]);
    }
  });
}

void run(const RotateBackward& op, const Cpu& cpu) {
  const int64_t tokens = op.grad_qk.rows;
  const int64_t slices = op.partials.present() ? op.partials.rows : larger<int64_t>(tokens, 1);
  const int64_t slice_rows = ceil_div(tokens, slices);
  parallel(cpu, slices, slice_rows * op.grad_qk.cols, [&](int64_t slice) {
    float* partial = op.partials.present() ? op.partials.at<float>(slice, 0) : nullptr;
    if (partial != nullptr) std::fill_n(partial, op.partials.cols, 0.0F);
    for (int64_t token = slice * slice_rows; token < smaller(tokens, (slice + 1) * slice_rows); ++token) {
      for (int64_t head = 0; head < op.rotation.heads(); ++head) backward_head(op, token, head, partial);
    }
  });
}

}  // namespace tigon
