#include <cmath>
#include <numeric>

#include "plan/activation_plan.h"
#include "plan/pipeline_split.h"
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
                   .is_gated = true,
                   .experts = 128,
                   .top_k = 8,
                   .rows = 8192,
                   .attention_pairs = int64_t{8192} * 4096},
          .vocabulary = 151936,
          .labelled = 6144,
          .logit_rows = 2048,
          .kernel_path = KernelPath::hopper};
}

double total_flops(const StepShape& step, const ActivationPlan& plan) {
  double total = 0;
  for (const Recompute level : plan.text) total += recomputed_flops(step.text, level);
  return total;
}

TEST(Memory, EachLevelHoldsWhatItsBlocksSave) {
  const auto saved = [](Recompute level) { return saved_bytes(experts_step(1).text, 2, level) / kMiB; };
  EXPECT_EQ(saved(layer), 32);
  EXPECT_EQ(saved(products), 32 + 64 + 1);
  EXPECT_EQ(saved(mlp), 97 + 1 + 80 + 32 + 32 + 2);
  EXPECT_EQ(saved(none), 244 + 198);
}

TEST(ActivationPlan, SavesTheDeltaRulesStatesOnlyWhereNothingElseIsRecomputed) {
  StepShape step = experts_step(4);
  step.text.mlp_trains = false;
  step.text.recurrent_blocks = 3;
  step.text.recurrent_key_width = 2048;
  step.text.recurrent_value_width = 4096;
  step.text.recurrent_head_size = 128;
  step.text.delta_on_tensor_cores = true;
  EXPECT_EQ(4 * mixer_state_bytes(step.text, 2) / kMiB, 3 * (128 + 64 + 128 + 47));
  const int64_t all = peak_bytes(step, choose_activation_plan(step, {.memory_budget = 80'000 * kMiB}));
  EXPECT_TRUE(choose_activation_plan(step, {.memory_budget = all}).saves_states);
  const ActivationPlan tighter = choose_activation_plan(step, {.memory_budget = all - 1});
  EXPECT_FALSE(tighter.saves_states);
  EXPECT_THAT(tighter.text, Each(none));
  EXPECT_FALSE(choose_activation_plan(step, {.memory_budget = all, .level = mlp}).saves_states);
}

TEST(ActivationPlan, SavesTheProjectionsInputsOnlyForTrainedWeightsAndInSpareMemory) {
  StepShape step = experts_step(4);
  step.text.experts = 0;
  const int64_t all = peak_bytes(step, {std::vector(4, none)}) + kMiB * 4 * (32 + 32 + 12);
  EXPECT_TRUE(choose_activation_plan(step, {all}).saves_inputs);
  EXPECT_FALSE(choose_activation_plan(step, {all - 1}).saves_inputs);
  step.text.lora_ranks = 16;
  EXPECT_FALSE(choose_activation_plan(step, {2 * all}).saves_inputs);
}

TEST(Memory, OffloadingLeavesOnlyTheRoutingOfEachSplitLayer) {
  const auto split_step = [](int64_t layers) {
    StepShape step = experts_step(layers);
    step.text.is_split = true;
    return step;
  };
  const auto peak = [&](int64_t layers, bool offloads) {
    return peak_bytes(split_step(layers), {std::vector(layers, layer), {}, offloads});
  };
  const int64_t saved = saved_bytes(split_step(1).text, 2, layer);
  EXPECT_EQ(peak(48, true) - peak(4, true), 44 * (saved - 32 * kMiB));
  EXPECT_EQ(peak(48, false) - peak(4, false), 44 * saved);
}

TEST(ActivationPlan, RecomputesNothingIfThatFitsAndTheEarliestLayersFirst) {
  const StepShape step = experts_step(4);
  const int64_t all = peak_bytes(step, {std::vector(4, none)});
  EXPECT_THAT(choose_activation_plan(step, {all}).text, Each(none));
  EXPECT_THAT(choose_activation_plan(step, {all - 1}).text, ElementsAre(mlp, none, none, none));
}

TEST(ActivationPlan, IsWithinOneGemmOfTheBestThatFits) {
  const StepShape step = experts_step(5);
  const int64_t most = peak_bytes(step, {std::vector(5, none)});
  for (int64_t budget = peak_bytes(step, {std::vector(5, layer)}); budget < most; budget += 37 * kMiB) {
    double best = INFINITY;
    for (int digits = 0; digits < 1 << 10; ++digits) {
      ActivationPlan other;
      for (int block = 0; block < 5; ++block)
        other.text.push_back(static_cast<Recompute>(digits >> 2 * block & 3));
      if (peak_bytes(step, other) <= budget) best = std::min(best, total_flops(step, other));
    }
    const ActivationPlan chosen = choose_activation_plan(step, {budget});
    EXPECT_FALSE(chosen.offloads);
    EXPECT_LE(peak_bytes(step, chosen), budget);
    EXPECT_LE(total_flops(step, chosen), best + recomputed_flops(step.text, mlp));
  }
}

TEST(ActivationPlan, OffloadsOnlyAsALastResortAndHonoursTheRequest) {
  const StepShape step = experts_step(8);
  EXPECT_TRUE(choose_activation_plan(step, {0}).offloads);
  EXPECT_THAT(choose_activation_plan(step, {0}).text, Each(layer));
  EXPECT_FALSE(choose_activation_plan(step, {.memory_budget = 0, .offloads = false}).offloads);
  EXPECT_THAT(choose_activation_plan(step, {.memory_budget = 0, .level = none}).text, Each(none));
  EXPECT_THAT(choose_activation_plan(step, {.memory_budget = kMiB << 20, .level = products}).text,
              Each(products));
}

TEST(ActivationPlan, StaysGatheredOnlyWhereThatRecomputesLittle) {
  const StepShape step = experts_step(12);
  const int64_t all = peak_bytes(step, {std::vector(12, none)});
  const auto gather_policy = [&](int64_t free_mib, int64_t model_mib, int64_t block_mib) {
    return choose_gather_policy(step, {all + free_mib * kMiB}, {model_mib * kMiB, block_mib * kMiB});
  };
  EXPECT_EQ(gather_policy(900, 900, 300), GatherPolicy::once);
  EXPECT_EQ(gather_policy(0, 900, 300), GatherPolicy::blocks_once);
  EXPECT_EQ(gather_policy(0, 9000, 1500), GatherPolicy::each_pass);
  EXPECT_EQ(gather_policy(0, 900, 0), GatherPolicy::each_pass);
}

TEST(PipelineSplit, LeavesTheBusiestRankAsLittleAsAnySplitCould) {
  for (const EndCosts ends : {EndCosts{0, 0}, EndCosts{3.4, 1.2}, EndCosts{0.3, 30}}) {
    const auto busiest = [&](double first, double middle, double last) {
      return std::max({first + ends.first, middle, last + ends.last});
    };
    double best = INFINITY;
    for (int first = 2; first <= 16; ++first) {
      for (int middle = 2; first + middle <= 18; ++middle)
        best = std::min(best, busiest(first, middle, 20 - first - middle));
    }
    const auto stages = split_layers(20, 3, 2, ends);
    EXPECT_THAT(stages, Each(testing::Gt(0)));
    EXPECT_EQ(std::accumulate(stages.begin(), stages.end(), int64_t{0}), 20);
    EXPECT_EQ(busiest(stages[0] + stages[3], stages[1] + stages[4], stages[2] + stages[5]), best);
  }
  EXPECT_THROW(split_layers(5, 3, 2, {}), std::invalid_argument);
}

}  // namespace
}  // namespace tigon
