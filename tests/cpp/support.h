// Test matrices that own their storage, and checks on them.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/access.h"
#include "core/backend.h"

namespace tigon {

class TestMatrix {
 public:
  // Fills the matrix with NaN, also between rows, so that a test notices an element that is never written.
  TestMatrix(int64_t rows, int64_t cols, DType dtype = DType::f32, int64_t gap = 0)
      : bytes_(rows * (cols + gap) * size_of(dtype), 0xff),
        view_{bytes_.data(), dtype, rows, cols, cols + gap} {}

  TestMatrix(const std::vector<std::vector<float>>& rows, DType dtype = DType::f32, int64_t gap = 0)
      : TestMatrix(std::ssize(rows), std::ssize(rows[0]), dtype, gap) {
    for (int64_t row = 0; row < view_.rows; ++row) {
      for (int64_t col = 0; col < view_.cols; ++col) set_element(view_, row, col, rows[row][col]);
    }
  }

  TestMatrix(const TestMatrix&) = delete;
  TestMatrix& operator=(const TestMatrix&) = delete;

  operator Matrix() const { return view_; }
  const Matrix* operator->() const { return &view_; }

  // Returns the elements in row-major order.
  std::vector<float> values() const {
    std::vector<float> result;
    for (int64_t row = 0; row < view_.rows; ++row) {
      for (int64_t col = 0; col < view_.cols; ++col) result.push_back(element(view_, row, col));
    }
    return result;
  }

 private:
  std::vector<uint8_t> bytes_;
  Matrix view_;
};

using Rows = std::vector<std::vector<float>>;

// Returns deterministic, irregular values between -1 and 1.
inline Rows varied(int64_t rows, int64_t cols, float phase = 0.0F) {
  Rows result(rows, std::vector<float>(cols));
  for (auto& row : result) {
    for (float& value : row) value = std::sin(phase += 2.4F);
  }
  return result;
}

inline auto near(const std::vector<float>& expected, float tolerance = 1e-6F) {
  return testing::Pointwise(testing::FloatNear(tolerance), expected);
}

inline auto rejects(const std::string& fragment) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(fragment));
}

// Expects `gradient` to match finite differences of sum(upstream * forward()) in each element of `input`.
template <class Forward>
void expect_slope(const Matrix& input, const std::vector<float>& gradient, const std::vector<float>& upstream,
                  const Forward& forward) {
  // With central differences in fp32, the truncation error is about kStep^2, and the rounding error is about
  // 1e-7 / kStep for each term.
  constexpr float kStep = 1e-2F;
  constexpr float kTolerance = 1e-3F;
  std::vector<float> numerical;
  for (int64_t i = 0; i < input.rows * input.cols; ++i) {
    float& value = *input.at<float>(i / input.cols, i % input.cols);
    const float original = value;
    double difference = 0;
    for (const float sign : {1.0F, -1.0F}) {
      value = original + sign * kStep;
      const std::vector<float> output = forward();
      for (size_t j = 0; j < output.size(); ++j) difference += double{sign} * upstream[j] * output[j];
    }
    value = original;
    numerical.push_back(static_cast<float>(difference / (2 * kStep)));
  }
  EXPECT_THAT(gradient, near(numerical, kTolerance));
}

}  // namespace tigon
