#include "kernels/softmax/softmax.h"

#include "support.h"

namespace tigon {
namespace {

using testing::Each;
using testing::ElementsAre;

// Rows are padded to 8 elements, here with NaN, which must not reach any result.
TestMatrix padded(const Rows& rows) {
  return {rows, DType::f32, round_up(std::ssize(rows[0]), 8) - std::ssize(rows[0])};
}

std::vector<float> cross_entropy(const Matrix& logits, int32_t target, float weight = 1, float smoothing = 0,
                                 bool differentiate = false) {
  std::vector<float> results(2, NAN);
  run(CrossEntropy{logits, &target, &weight, smoothing, differentiate, results.data()}, Cpu{});
  return results;
}

TEST(CrossEntropy, WeighsAndSmoothsTheNegativeLogProbability) {
  const TestMatrix logits = padded({{0, std::log(2.0F), std::log(5.0F)}});
  EXPECT_THAT(cross_entropy(logits, 1), near({std::log(4.0F), 0}));
  const float mean = (std::log(8.0F) + std::log(4.0F) + std::log(1.6F)) / 3;
  EXPECT_THAT(cross_entropy(logits, 2, 2, 0.25F), near({2 * (0.75F * std::log(1.6F) + 0.25F * mean), 1}));
}

TEST(CrossEntropy, OnlyTheFirstLargestLogitIsCorrect) {
  const TestMatrix logits = padded({{0, 0, 3, 3, 0, 0, 0, 0, 0, 3, 0}});
  for (int target = 0; target < logits->cols; ++target)
    EXPECT_EQ(cross_entropy(logits, target)[1], target == 2) << target;
}

TEST(CrossEntropy, APaddingRowGivesZeros) {
  const TestMatrix logits = padded(varied(1, 11));
  EXPECT_THAT(cross_entropy(logits, -1, 1, 0.1F, /*differentiate=*/true), Each(0));
  EXPECT_THAT(logits.values(), Each(0));
}

TEST(CrossEntropy, ATargetInThePaddingGivesNan) {
  EXPECT_THAT(cross_entropy(padded({{1, 2, 3}}), 3), ElementsAre(testing::IsNan(), 0));
}

TEST(CrossEntropy, ReplacesTheLogitsByTheirGradient) {
  const TestMatrix logits = padded(varied(1, 43));
  const TestMatrix gradient = padded(varied(1, 43));
  cross_entropy(gradient, 41, 2, 0.25F, /*differentiate=*/true);
  expect_slope(logits, gradient.values(), {1, 0}, [&] { return cross_entropy(logits, 41, 2, 0.25F); });
}

SoftmaxStats softmax_stats(const Matrix& logits, int32_t target, int64_t first_token, float temperature) {
  SoftmaxStats stats{};
  run(SoftmaxStatsForward{{logits, &target, first_token, temperature}, &stats}, Cpu{});
  return stats;
}

std::vector<float> fields(const SoftmaxStats& stats) { return {stats.lse, stats.target, stats.expected}; }

TEST(SoftmaxStats, DescribesOneShardAtATemperature) {
  const float z = std::log(3.0F);
  const TestMatrix logits = padded({{0, 2 * z}});
  EXPECT_THAT(fields(softmax_stats(logits, 11, 10, 2)), near({std::log(4.0F), z, 0.75F * z}));
  EXPECT_EQ(softmax_stats(logits, 9, 10, 2).target, 0);
  EXPECT_EQ(softmax_stats(logits, 12, 10, 2).target, 0);
}

TEST(SoftmaxStats, BackwardReplacesTheLogitsByTheirGradient) {
  const TestMatrix logits = padded(varied(1, 11));
  const TestMatrix gradient = padded(varied(1, 11));
  const int32_t target = 19;
  const SoftmaxStats stats = softmax_stats(logits, target, 10, 0.7F);
  const SoftmaxStats upstream{0.5F, -1, 2};
  run(SoftmaxStatsBackward{{gradient, &target, 10, 0.7F}, &stats, &upstream}, Cpu{});
  expect_slope(logits, gradient.values(), fields(upstream),
               [&] { return fields(softmax_stats(logits, target, 10, 0.7F)); });
}

}  // namespace
}  // namespace tigon
