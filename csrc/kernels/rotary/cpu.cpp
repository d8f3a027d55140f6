#include <algorithm>
#include <array>

#include "core/access.h"
#include "core/threads.h"
#include "kernels/rotary/table.h"

namespace tigon {
namespace {

using Head = std::array<float, 256>;

// Reads one head, scaled to unit RMS if there is a norm, and returns the scale.
float read_unit(const Rotation& rotation, int64_t token, int64_t head, Head& unit) {
  const int64_t size = rotation.table.cols;
  double squares = 0;
  for (int64_t i = 0; i < size; ++i) {
    unit[i] = element(rotation.qk, token, head * size + i);
    squares += unit[i] * unit[i];
  }
  if (!rotation.q_weight.present()) return 1.0F;
  const float rstd = inverse_sqrt(static_cast<float>(squares / static_cast<double>(size)) + rotation.eps);
  for (int64_t i = 0; i < size; ++i) unit[i] *= rstd;
  return rstd;
}

void turn(const Matrix& table, int64_t token, float direction, Head& x) {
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
  const int64_t size = rotation.table.cols;
  const bool is_query = head < rotation.query_heads;
  const int64_t first = (is_query ? head : head - rotation.query_heads) * size;
  Head grad{};
  for (int64_t i = 0; i < size; ++i) grad[i] = element(is_query ? op.grad_q : op.grad_k, token, first + i);
  turn(rotation.table, token, -1.0F, grad);
  if (partial != nullptr) {
    Head unit;
    const float rstd = read_unit(rotation, token, head, unit);
    float along = 0.0F;
    for (int64_t i = 0; i < size; ++i) {
      partial[(is_query ? 0 : size) + i] += grad[i] * unit[i];
      grad[i] *= element(is_query ? rotation.q_weight : rotation.k_weight, 0, i);
      along += grad[i] * unit[i] / static_cast<float>(size);
    }
    for (int64_t i = 0; i < size; ++i) grad[i] = rstd * (grad[i] - unit[i] * along);
  }
  for (int64_t i = 0; i < size; ++i) set_element(op.grad_qk, token, head * size + i, grad[i]);
}

}  // namespace

void run(const RotaryTable& op, const Cpu& cpu) {
  for_each_pack<1>(cpu, op.table.rows, op.table.cols / 2, RotaryTableEntry{op});
}

void run(const RotateForward& op, const Cpu& cpu) {
  const Rotation& rotation = op.rotation;
  const int64_t size = rotation.table.cols;
  parallel(cpu, op.out.rows, op.out.cols, [&](int64_t token) {
    Head x{};
    for (int64_t head = 0; head < op.out.cols / size; ++head) {
      const Matrix& weight = head < rotation.query_heads ? rotation.q_weight : rotation.k_weight;
      read_unit(rotation, token, head, x);
      for (int64_t i = 0; weight.present() && i < size; ++i) x[i] *= element(weight, 0, i);
      turn(rotation.table, token, 1.0F, x);
      for (int64_t i = 0; i < size; ++i) set_element(op.out, token, head * size + i, x[i]);
    }
  });
}

void run(const RotateBackward& op, const Cpu& cpu) {
  const int64_t tokens = op.grad_qk.rows;
  const int64_t slices = op.partials.present() ? op.partials.rows : larger<int64_t>(tokens, 1);
  const int64_t height = ceil_div(tokens, slices);
  parallel(cpu, slices, height * op.grad_qk.cols, [&](int64_t slice) {
    float* partial = op.partials.present() ? op.partials.at<float>(slice, 0) : nullptr;
    if (partial != nullptr) std::fill_n(partial, op.partials.cols, 0.0F);
    for (int64_t token = slice * height; token < smaller(tokens, (slice + 1) * height); ++token) {
      for (int64_t head = 0; head < op.grad_qk.cols / op.rotation.table.cols; ++head) {
        backward_head(op, token, head, partial);
      }
    }
  });
}

}  // namespace tigon
