#include "kernels/norm/norm.h"

#include "kernels/column_sum/column_sum.h"
#include "support.h"

namespace tigon {
namespace {

using testing::ElementsAre;

TEST(Norm, RmsDividesByTheRootMeanSquareWithEpsilon) {
  const TestMatrix y(1, 2);
  RowMoments moments{};
  run(NormForward{.x = TestMatrix(Rows{{3, -4}}),
                  .weight = TestMatrix(Rows{{1, 2}}),
                  .eps = 3.5F,
                  .y = y,
                  .moments = &moments},
      Cpu{});
  EXPECT_THAT(y.values(), ElementsAre(0.75, -2));
  EXPECT_THAT(moments, testing::FieldsAre(0, 0.25));
}

TEST(Norm, CentresTheSumAsItWasRounded) {
  const TestMatrix sum(1, 2, DType::bf16);
  const TestMatrix y(1, 2);
  RowMoments moments{};
  run(NormForward{.x = TestMatrix(Rows{{256, 260}}, DType::bf16),
                  .delta = TestMatrix(Rows{{0.5F, 0}}),
                  .weight = TestMatrix(Rows{{1, 2}}),
                  .bias = TestMatrix(Rows{{10, 20}}),
                  .centered = true,
                  .sum = sum,
                  .y = y,
                  .moments = &moments},
      Cpu{});
  EXPECT_THAT(sum.values(), ElementsAre(256, 260));
  EXPECT_THAT(y.values(), ElementsAre(9, 22));
}

class NormGradients : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Centered, NormGradients, testing::Bool());

TEST_P(NormGradients, MatchFiniteDifferencesAndRecomputeTheOutputInPlace) {
  constexpr int64_t kRows = 5;
  constexpr int64_t kWidth = 7;
  const bool centered = GetParam();
  const TestMatrix x(varied(kRows, kWidth), DType::f32, 3);
  const TestMatrix weight(varied(1, kWidth, 1));
  const TestMatrix shift(varied(1, kWidth, 2));
  const Matrix bias = centered ? shift : Matrix{};
  std::vector<RowMoments> moments(kRows);
  const auto forward = [&] {
    const TestMatrix y(kRows, kWidth);
    run(NormForward{x, {}, weight, bias, 1e-3F, centered, {}, y, moments.data()}, Cpu{});
    return y.values();
  };
  const std::vector<float> y = forward();

  const TestMatrix buffer(varied(kRows, kWidth, 1.5F));
  const std::vector<float> upstream = buffer.values();
  const TestMatrix grad_x(kRows, kWidth);
  // The last slice gets no rows, and must still be written.
  const TestMatrix partials(4, centered ? 2 * kWidth : kWidth);
  run(NormBackward{x, buffer, {}, weight, bias, moments.data(), centered, grad_x, buffer, partials}, Cpu{});
  const auto total = [&](int64_t first) {
    const TestMatrix out(1, kWidth);
    run(ColumnSum{partials->block(0, first, partials->rows, kWidth), out}, Cpu{});
    return out.values();
  };

  EXPECT_THAT(buffer.values(), near(y));
  expect_slope(x, grad_x.values(), upstream, forward);
  expect_slope(weight, total(0), upstream, forward);
  if (centered) expect_slope(bias, total(kWidth), upstream, forward);
}

}  // namespace
}  // namespace tigon
