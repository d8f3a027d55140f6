#include <cmath>

#include "plan/saving.h"
#include "support.h"

namespace tigon {
namespace {

using enum Recompute;
using testing::Each;
using testing::ElementsAre;

constexpr int64_t kMiB = int64_t{1} << 20;

// Qwen3-VL-30B-A3B on one row of 8,192 tokens.
StepShape experts_step(int64_t layers) {
  return {.text = {.blocks = layers,
                   .width = 2048,
                   .query_width = 4096,
                   .key_width = 512,
                   .heads = 32,
                   .inner_width = 768,
                   .is_gated = 1,
                   .experts = 128,
                   .top_k = 8,
                   .rows = 8192,
                   .attended_pairs = int64_t{8192} * 4096},
          .vocabulary = 151936,
          .labelled = 6144,
          .logit_rows = 2048,
          .gathers_in_products = 1};
}

double total_flops(const StepShape& step, const Saving& saving) {
  double total = 0;
  for (const Recompute level : saving.text) total += repeated_flops(step.text, level);
  return total;
}

TEST(Memory, EachLevelKeepsWhatItsOperatorsSave) {
  const auto kept = [](Recompute level) { return kept_bytes(experts_step(1).text, 2, level) / kMiB; };
  EXPECT_EQ(kept(layer), 32 + 1);
  EXPECT_EQ(kept(products), 33 + 64 + 1);
  EXPECT_EQ(kept(mlp), 98 + 80 + 32 + 32 + 2);
  EXPECT_EQ(kept(none), 244 + 198);
}

TEST(Memory, OffloadingLeavesOnlyTheRoutingOfEachBlock) {
  const auto peak = [](int64_t layers, bool offloads) {
    return peak_bytes(experts_step(layers), {std::vector(layers, layer), {}, offloads});
  };
  const int64_t kept = kept_bytes(experts_step(1).text, 2, layer);
  EXPECT_EQ(peak(48, true) - peak(4, true), 44 * (kept - 32 * kMiB));
  EXPECT_EQ(peak(48, false) - peak(4, false), 44 * kept);
}

TEST(Saving, RepeatsNothingIfThatFitsAndTheEarliestLayersFirst) {
  const StepShape step = experts_step(4);
  const int64_t all = peak_bytes(step, {std::vector(4, none)});
  EXPECT_THAT(choose_saving(step, {all}).text, Each(none));
  EXPECT_THAT(choose_saving(step, {all - 1}).text, ElementsAre(mlp, none, none, none));
}

TEST(Saving, IsWithinOneProductOfTheBestThatFits) {
  const StepShape step = experts_step(5);
  const int64_t most = peak_bytes(step, {std::vector(5, none)});
  for (int64_t budget = peak_bytes(step, {std::vector(5, layer)}); budget < most; budget += 37 * kMiB) {
    double best = INFINITY;
    for (int digits = 0; digits < 1 << 10; ++digits) {
      Saving other;
      for (int block = 0; block < 5; ++block)
        other.text.push_back(static_cast<Recompute>(digits >> 2 * block & 3));
      if (peak_bytes(step, other) <= budget) best = std::min(best, total_flops(step, other));
    }
    const Saving chosen = choose_saving(step, {budget});
    EXPECT_FALSE(chosen.offloads);
    EXPECT_LE(peak_bytes(step, chosen), budget);
    EXPECT_LE(total_flops(step, chosen), best + repeated_flops(step.text, mlp));
  }
}

TEST(Saving, OffloadsOnlyAsALastResortAndKeepsWhatWasAsked) {
  const StepShape step = experts_step(8);
  EXPECT_TRUE(choose_saving(step, {0}).offloads);
  EXPECT_THAT(choose_saving(step, {0}).text, Each(layer));
  EXPECT_FALSE(choose_saving(step, {.budget_bytes = 0, .offloads = false}).offloads);
  EXPECT_THAT(choose_saving(step, {.budget_bytes = 0, .level = none}).text, Each(none));
  EXPECT_THAT(choose_saving(step, {.budget_bytes = kMiB << 20, .level = products}).text, Each(products));
}

}  // namespace
}  // namespace tigon
