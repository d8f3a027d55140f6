#include <bitset>

#include "kernels/activation/activation.h"
#include "kernels/add/add.h"
#include "kernels/column_sum/column_sum.h"
#include "kernels/dropout/dropout.h"
#include "kernels/dropout/mask.h"
#include "kernels/rearrange/rearrange.h"
#include "support.h"

namespace tigon {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(Add, ScalesMixesDtypesAndMayOverwriteAnOperand) {
  const TestMatrix a(Rows{{1, 2, 3}, {4, 5, 6}}, DType::bf16, 1);
  const TestMatrix b(Rows{{10, 20, 30}, {40, 50, 60}});
  const float scale = 0.5F;
  run(Add{.a = a, .b = b, .out = b, .scale = &scale}, Cpu{});
  EXPECT_THAT(b.values(), ElementsAre(10.5, 21, 31.5, 42, 52.5, 63));
}

TEST(Add, WritesOnlyItsOwnColumns) {
  const TestMatrix out(Rows{{0, 0, 0}, {0, 0, 0}}, DType::f16);
  run(Add{.a = TestMatrix(Rows{{1}, {2}}), .out = out->block(0, 1, 2, 1)}, Cpu{});
  EXPECT_THAT(out.values(), ElementsAre(0, 1, 0, 0, 2, 0));
}

TEST(Dropout, MasksByPositionWhateverTheLayoutAndAddsToItsBase) {
  const int32_t seed = 7;
  const TestMatrix packed(Rows(4, std::vector<float>(8, 1)), DType::bf16);
  const TestMatrix ragged(Rows(4, std::vector<float>(8, 1)), DType::f32, 1);
  run(Dropout{packed, packed, packed, &seed, 0.5F}, Cpu{});
  run(Dropout{ragged, ragged, ragged, &seed, 0.5F}, Cpu{});
  EXPECT_EQ(packed.values(), ragged.values());
  EXPECT_THAT(packed.values(), testing::AllOf(Each(testing::AnyOf(1, 3)), testing::IsSupersetOf({1, 3})));
}

// Returns the largest z-score, over all pairs of lines, of the correlation between their masks.
template <class Keeps>
double largest_correlation(const Keeps& keeps) {
  constexpr int kSide = 2048;
  std::vector<std::bitset<kSide>> lines(kSide);
  for (int line = 0; line < kSide; ++line) {
    for (int i = 0; i < kSide; ++i) lines[line][i] = keeps(line, i);
  }
  double largest = 0;
  for (int line = 0; line < kSide; ++line) {
    for (int other = 0; other < line; ++other) {
      const auto disagreements = static_cast<double>((lines[line] ^ lines[other]).count());
      largest = std::max(largest, std::abs(2 * disagreements - kSide) / std::sqrt(kSide));
    }
  }
  return largest;
}

// Among two million pairs, independent coin flips stay below 6.5 with a probability of 0.9998.
TEST(DropoutMask, HasUncorrelatedRowsAndColumns) {
  const auto keeps = [](int row, int col) {
    return DropoutMask(0.5F).keeps(DropoutMask::row_key(7, row), DropoutMask::column_key(col));
  };
  EXPECT_LT(largest_correlation(keeps), 6.5);
  EXPECT_LT(largest_correlation([&](int col, int row) { return keeps(row, col); }), 6.5);
}

TEST(Rearrange, DeinterleavesGroupsAndInterleavesThemAgain) {
  const TestMatrix interleaved(Rows{{1, 10, 2, 20}});
  const TestMatrix separated(2, 2);
  const BatchedMatrix stored{interleaved->block(0, 0, 1, 2), 1, 2};
  const BatchedMatrix packed{separated->block(0, 0, 1, 2), 2};
  run(Rearrange{std::vector{StridedCopy{stored, packed, 2}}, 2}, Cpu{});
  EXPECT_THAT(separated.values(), ElementsAre(2, 4, 20, 40));
  run(Rearrange{std::vector{StridedCopy{packed, stored, 1, true}}, 2}, Cpu{});
  EXPECT_THAT(interleaved.values(), ElementsAre(3, 30, 6, 60));
}

TEST(ColumnSum, WritesEverySliceAndThenAccumulates) {
  const TestMatrix x(Rows{{1}, {2}, {3}, {4}, {5}});
  const TestMatrix out(4, 1);
  run(ColumnSum{.x = x, .out = out}, Cpu{});
  EXPECT_THAT(out.values(), ElementsAre(3, 7, 5, 0));
  run(ColumnSum{.x = x, .out = out, .accumulate = true}, Cpu{});
  EXPECT_THAT(out.values(), ElementsAre(6, 14, 10, 0));
}

TEST(ColumnSum, RoundsOnlyTheTotal) {
  const TestMatrix out(1, 2, DType::bf16);
  run(ColumnSum{.x = TestMatrix(Rows(1024, {1, 1}), DType::bf16), .out = out}, Cpu{});
  EXPECT_THAT(out.values(), Each(1024));
}

float activated(Activation kind, const std::vector<float>& x) {
  const TestMatrix y(1, 1);
  run(ActivationForward{.kind = kind, .x = TestMatrix(Rows{x}), .y = y}, Cpu{});
  return y.values()[0];
}

TEST(Activation, FollowsItsFormula) {
  for (const float x : {-3.0F, -0.5F, 0.0F, 1.0F, 4.0F}) {
    const double tanh_form = x / 2 * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x)));
    EXPECT_NEAR(activated(Activation::swiglu, {x, 2}), 2 * x / (1 + std::exp(-x)), 1e-6);
    EXPECT_NEAR(activated(Activation::geglu, {x, 2}), 2 * tanh_form, 1e-6);
    EXPECT_NEAR(activated(Activation::gelu_tanh, {x}), tanh_form, 1e-6);
    EXPECT_NEAR(activated(Activation::gelu_erf, {x}), x / 2 * std::erfc(-x / std::sqrt(2.0)), 1e-6);
  }
}

TEST(Activation, BackwardMatchesFiniteDifferencesAndRecomputesTheOutputInPlace) {
  using enum Activation;
  for (const Activation kind : {swiglu, geglu, gelu_tanh, gelu_erf}) {
    SCOPED_TRACE(static_cast<int>(kind));
    const TestMatrix x(varied(3, is_gated(kind) ? 16 : 8));
    const TestMatrix weights(Rows{{2, 0, 0.5F}});
    const float* scale = weights->at<float>(0, 0);
    const auto forward = [&] {
      const TestMatrix y(3, 8);
      run(ActivationForward{kind, x, y, scale}, Cpu{});
      return y.values();
    };
    const TestMatrix buffer(varied(3, 8, 1));
    const std::vector<float> upstream = buffer.values();
    const TestMatrix grad_x(3, x->cols);
    std::vector<float> grad_weights(3, NAN);
    run(ActivationBackward{kind, x, buffer, grad_x, buffer, scale, grad_weights.data()}, Cpu{});
    EXPECT_THAT(buffer.values(), near(forward()));
    expect_slope(x, grad_x.values(), upstream, forward);
    expect_slope(weights, grad_weights, upstream, forward);
  }
}

}  // namespace
}  // namespace tigon
