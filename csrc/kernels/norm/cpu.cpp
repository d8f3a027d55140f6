#include <algorithm>
#include <vector>

#include "core/access.h"
#include "core/fp8.h"
#include "core/threads.h"
#include "kernels/norm/norm.h"

namespace tigon {
namespace {

float element_or_zero(const Matrix& matrix, int64_t row, int64_t col) {
  return matrix.present() ? element(matrix, row, col) : 0.0F;
}

void backward_row(const NormBackward& op, int64_t row, float* partial) {
  const int64_t width = op.sum.cols;
  const auto [mean, rstd] = op.moments[row];
  double dot = 0;
  double total = 0;
  for (int64_t col = 0; col < width; ++col) {
    const float grad = element(op.grad_y, row, col) * (op.offset + element(op.weight, 0, col));
    dot += grad * (element(op.sum, row, col) - mean) * rstd;
    total += grad;
  }
  const auto mean_dot = static_cast<float>(dot / static_cast<double>(width));
  const float mean_grad = op.centered ? static_cast<float>(total / static_cast<double>(width)) : 0.0F;
  for (int64_t col = 0; col < width; ++col) {
    const float x_hat = (element(op.sum, row, col) - mean) * rstd;
    const float grad_y = element(op.grad_y, row, col);
    const float weight = op.offset + element(op.weight, 0, col);
    const float grad_x = rstd * (grad_y * weight - x_hat * mean_dot - mean_grad);
    set_element(op.grad_x, row, col, grad_x + element_or_zero(op.grad_sum, row, col));
    if (op.y.present()) set_element(op.y, row, col, x_hat * weight + element_or_zero(op.bias, 0, col));
    partial[col] += grad_y * x_hat;
    if (op.centered) partial[width + col] += grad_y;
  }
}

}  // namespace

void run(const NormForward& op, const Cpu& cpu) {
  const int64_t width = op.x.cols;
  const Matrix& sum = op.delta.present() ? op.sum : op.x;
  parallel(cpu, op.x.rows, width, [&](int64_t row) {
    double total = 0;
    for (int64_t col = 0; col < width; ++col) {
      if (op.delta.present())
        set_element(sum, row, col, element(op.x, row, col) + element(op.delta, row, col));
      if (op.centered) total += element(sum, row, col);
    }
    const auto mean = static_cast<float>(total / static_cast<double>(width));
    double squares = 0;
    for (int64_t col = 0; col < width; ++col) {
      const float deviation = element(sum, row, col) - mean;
      squares += deviation * deviation;
    }
    const float rstd = inverse_sqrt(static_cast<float>(squares / static_cast<double>(width)) + op.eps);
    op.moments[row] = {mean, rstd};
    const auto y = [&](int64_t col) {
      const float x_hat = (element(sum, row, col) - mean) * rstd;
      return x_hat * (op.offset + element(op.weight, 0, col)) + element_or_zero(op.bias, 0, col);
    };
    for (int64_t col = 0; col < width && op.y.present(); ++col) set_element(op.y, row, col, y(col));
    if (op.fp8_data == nullptr) return;
    float amax = 0.0F;
    for (int64_t col = 0; col < width; ++col)
      amax = larger(amax, magnitude_for_amax(round_to(op.y.dtype, y(col))));
    op.amaxes[row] = amax;
    const float inverse = power_of_two(-scale_exponent(amax));
    for (int64_t col = 0; col < width; ++col)
      op.fp8_data[row * width + col] = encode<Fp8::e4m3>(round_to(op.y.dtype, y(col)) * inverse);
  });
}

void run(const NormBackward& op, const Cpu& cpu) {
  const int64_t height = ceil_div(op.sum.rows, op.partials.rows);
  parallel(cpu, op.partials.rows, height * op.sum.cols, [&](int64_t slice) {
    auto* partial = op.partials.at<float>(slice, 0);
    std::fill_n(partial, op.partials.cols, 0.0F);
    for (int64_t row = slice * height; row < smaller(op.sum.rows, (slice + 1) * height); ++row) {
      backward_row(op, row, partial);
    }
  });
}

int64_t norm_partial_rows(const NormBackward& op, const Cpu& /*cpu*/) { return op.sum.rows / 32 + 1; }

}  // namespace tigon
