#include "plan/decoding.h"

#include <cmath>
#include <numbers>

#include "kernels/cached_attention/cached_attention.h"
#include "kernels/sample/rows.h"
#include "support.h"

namespace tigon {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

// These are Qwen3-VL-4B's text layers, whose KV cache takes 147,456 bytes per token.
const StepShape kDense{.text = {.blocks = 36,
                                .width = 2560,
                                .query_width = 4096,
                                .key_width = 1024,
                                .heads = 32,
                                .inner_width = 9728},
                       .vocabulary = 151936};
const DecodeRequest kRequest{.prompts = 64,
                             .generations = 8,
                             .prompt_tokens = 64 * int64_t{300},
                             .max_prompt_tokens = 1000,
                             .max_new_tokens = 1024,
                             .max_rows = 256,
                             .prefill_tokens = 8192};

TEST(Decoding, TakesTheMostRowsThatFit) {
  const DecodePlan all = size_decoding(kDense, kRequest, 100 * kGiB);
  EXPECT_EQ(all.rows, 256);
  EXPECT_EQ(all.prompt_slots, 64);
  const int64_t cache = (kRequest.prompt_tokens + all.rows * kRequest.max_new_tokens) * 147456;
  EXPECT_THAT(all.bytes - cache, testing::AllOf(testing::Gt(0), testing::Lt(2 * kGiB)));

  const DecodePlan fewer = size_decoding(kDense, kRequest, 10 * kGiB);
  EXPECT_EQ(fewer.rows % 8, 0);
  EXPECT_LE(fewer.bytes, 10 * kGiB);
  EXPECT_GT(size_decoding(kDense, kRequest, 12 * kGiB).rows, fewer.rows);
  EXPECT_EQ(size_decoding(kDense, kRequest, 0).rows, 1);
}

TEST(CacheRange, MapsPromptTokensAndThenGeneratedTokens) {
  const CacheRange range{
      .prompt_start = 10, .prompt_length = 3, .generated_start = 50, .generated_length = 2};
  EXPECT_EQ(range.row(2), 12);
  EXPECT_EQ(range.row(3), 50);
  EXPECT_TRUE(range.lies_within(53));
  EXPECT_FALSE(range.lies_within(52));
}

TEST(GumbelNoise, HasGumbelMomentsAndIsUncorrelatedBetweenSteps) {
  constexpr int kSamples = 200000;
  const GumbelNoise noise(1, 2, 0);
  const GumbelNoise next(1, 2, 1);
  double sum = 0;
  double squares = 0;
  double covariance = 0;
  for (int token = 0; token < kSamples; ++token) {
    const double centred = GumbelNoise::value(noise.bits_of(token)) - std::numbers::egamma;
    sum += centred;
    squares += centred * centred;
    covariance += centred * (GumbelNoise::value(next.bits_of(token)) - std::numbers::egamma);
  }
  EXPECT_NEAR(sum / kSamples, 0, 0.015);
  EXPECT_NEAR(squares / kSamples, std::numbers::pi * std::numbers::pi / 6, 0.04);
  EXPECT_NEAR(covariance / kSamples, 0, 0.02);
}

TEST(GumbelNoise, StaysBelowItsBound) {
  // The noise falls as the bits grow, so it is largest at the first value with each number of leading zeros.
  EXPECT_LT(GumbelNoise::value(0), GumbelNoise::upper_bound(0));
  for (uint32_t bits = 1; bits != 0; bits <<= 1)
    EXPECT_LT(GumbelNoise::value(bits), GumbelNoise::upper_bound(bits));
}

}  // namespace
}  // namespace tigon
