#include "kernels/adamw/adamw.h"

#include <numeric>

#include "support.h"

namespace tigon {
namespace {

using testing::Each;
using testing::FloatNear;

// This size makes two chunks, and ends in a partial pack.
constexpr int64_t kSize = kOptimizerChunk + 11;

TestMatrix filled(float value, DType dtype) { return {Rows{std::vector<float>(kSize, value)}, dtype}; }

// The state of a parameter of ones whose gradient is all twos.
struct State {
  TestMatrix parameter;
  TestMatrix gradient;
  TestMatrix first;
  TestMatrix second;
  int32_t step = 0;
  AdamwTensor tensor;

  State(DType parameter_dtype, DType dtype, float rate, float decay = 0)
      : parameter(filled(1, parameter_dtype)),
        gradient(filled(2, dtype)),
        first(filled(0, dtype)),
        second(filled(0, dtype)),
        tensor{parameter->data,
               gradient->data,
               first->data,
               second->data,
               nullptr,
               nullptr,
               &step,
               kSize,
               rate,
               decay,
               1,
               parameter_dtype,
               dtype} {}

  void update(float norm = 1, float max_norm = 0) {
    run(AdamwStep{{&tensor, 1}, {0.1F, 0.01F, 1e-8F, max_norm, &norm}}, Cpu{});
  }
};

TEST(GradientNorm, CoversEveryChunkOfEveryGradient) {
  const TestMatrix large = filled(2, DType::bf16);
  const TestMatrix small(Rows{{100, 3, 4}});
  const std::vector<Matrix> gradients{large, small->block(0, 1, 1, 2)};
  std::vector<float> scratch(3, NAN);
  float norm = NAN;
  run(GradientNorm{gradients, scratch.data(), &norm}, Cpu{});
  EXPECT_FLOAT_EQ(norm, std::sqrt(4.0F * kSize + 25));
}

TEST(Adamw, AConstantGradientMovesByTheLearningRateAfterDecay) {
  State state(DType::f32, DType::f32, 0.1F, 0.5F);
  state.update();
  state.update();
  EXPECT_THAT(state.parameter.values(), Each(FloatNear((0.95F - 0.1F) * 0.95F - 0.1F, 1e-6F)));
  EXPECT_EQ(state.step, 2);
}

TEST(Adamw, ClipsTheGradientBeforeTheMoments) {
  State state(DType::f32, DType::f32, 0.1F);
  state.update(/*norm=*/8, /*max_norm=*/2);
  EXPECT_THAT(state.first.values(), Each(FloatNear(0.05F, 1e-7F)));
  EXPECT_THAT(state.second.values(), Each(FloatNear(0.0025F, 1e-8F)));
}

TEST(Adamw, ANonFiniteNormSkipsTheUpdate) {
  State state(DType::f32, DType::f32, 0.1F);
  state.update(NAN);
  state.update(INFINITY);
  EXPECT_THAT(state.parameter.values(), Each(1));
  EXPECT_THAT(state.first.values(), Each(0));
  EXPECT_EQ(state.step, 0);
}

TEST(Adamw, AMasterKeepsUpdatesTooSmallForItsParameter) {
  State state(DType::bf16, DType::f32, 1e-3F);
  const TestMatrix master = filled(1, DType::f32);
  state.tensor.master = master->at<float>(0, 0);
  state.update();
  EXPECT_THAT(state.parameter.values(), Each(1));
  state.update();
  EXPECT_THAT(master.values(), Each(FloatNear(0.998F, 1e-6F)));
  EXPECT_THAT(state.parameter.values(), Each(1 - 0x1p-8F));
}

TEST(Adamw, StochasticRoundingKeepsSmallUpdatesOnAverage) {
  State state(DType::bf16, DType::bf16, 1e-3F);
  state.update();
  const std::vector<float> values = state.parameter.values();
  EXPECT_THAT(values, Each(testing::AnyOf(1, 1 - 0x1p-8F)));
  // The tolerance is four standard errors of the mean.
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / kSize, 0.999, 4e-5);
}

TEST(Adamw, TheSeedDeterminesTheRoundingNoise) {
  const auto updated = [](uint32_t seed) {
    State state(DType::bf16, DType::bf16, 1e-3F);
    state.tensor.seed = seed;
    state.update();
    return state.parameter.values();
  };
  EXPECT_EQ(updated(5), updated(5));
  EXPECT_NE(updated(5), updated(6));
}

}  // namespace
}  // namespace tigon
