// Matrices that own their values, and checks on them.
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
  // Holds NaN, also between rows, so that an element that is not written shows.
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

  // Row after row.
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

// Irregular values between -1 and 1.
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

// Expects `gradient` to be the slope of sum(upstream * forward()) in each element of `input`.
template <class Forward>
void expect_slope(const Matrix& input, const std::vector<float>& gradient, const std::vector<float>& upstream,
                  const Forward& forward) {
  // Central differences in fp32: the curvature costs about kStep^2, and rounding about 1e-7 / kStep a term.
  constexpr float kStep = 1e-2F;
  constexpr float kTolerance = 1e-3F;
  std::vector<float> slopes;
  for (int64_t i = 0; i < input.rows * input.cols; ++i) {
    float& value = *input.at<float>(i / input.cols, i % input.cols);
    const float original = value;
    double rise = 0;
    for (const float side : {1.0F, -1.0F}) {
      value = original + side * kStep;
      const std::vector<float> output = forward();
      for (size_t j = 0; j < output.size(); ++j) rise += double{side} * upstream[j] * output[j];
    }
    value = original;
    slopes.push_back(static_cast<float>(rise / (2 * kStep)));
  }
  EXPECT_THAT(gradient, near(slopes, kTolerance));
}

}  // namespace tigon
