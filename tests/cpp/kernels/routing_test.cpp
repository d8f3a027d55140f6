#include "kernels/expert_sort/expert_sort.h"
#include "kernels/router/router.h"
#include "support.h"

namespace tigon {
namespace {

using testing::Each;
using testing::ElementsAre;
using Ints = std::vector<int32_t>;

struct Routed {
  Ints experts;
  std::vector<float> weights;
  TestMatrix load;

  Routed(const Matrix& logits, int64_t top_k, bool normalize, int32_t valid)
      : experts(logits.rows * top_k), weights(experts.size(), NAN), load(logits.rows, 2 * logits.cols) {
    run(RouteForward{logits, &valid, top_k, normalize, experts.data(), weights.data(), load}, Cpu{});
  }
};

TEST(Route, ChoosesTheLargestFirstAndNothingForPaddingRows) {
  const TestMatrix logits(Rows(2, {std::log(2.0F), 0, std::log(5.0F), std::log(2.0F)}));
  const Routed raw(logits, 2, /*normalize=*/false, /*valid=*/1);
  EXPECT_THAT(raw.experts, ElementsAre(2, 0, -1, -1));
  EXPECT_THAT(raw.weights, near({0.5F, 0.2F, 0, 0}));
  EXPECT_THAT(raw.load.values(), near({1, 0, 1, 0, 0.2F, 0.1F, 0.5F, 0.2F, 0, 0, 0, 0, 0, 0, 0, 0}));
  EXPECT_THAT(Routed(logits, 2, /*normalize=*/true, /*valid=*/1).weights, near({5 / 7.0F, 2 / 7.0F, 0, 0}));
}

TEST(Route, MaskedExpertsComeLastAndAreDistinct) {
  const Routed routed(TestMatrix(Rows{{-INFINITY, 1, -INFINITY}}), 3, /*normalize=*/true, /*valid=*/1);
  EXPECT_THAT(routed.experts, ElementsAre(1, 0, 2));
  EXPECT_THAT(routed.weights, ElementsAre(1, 0, 0));
}

TEST(Route, BackwardMatchesFiniteDifferencesOfWeightsAndProbabilities) {
  const TestMatrix logits(Rows{{0.3F, -1, 1.2F, 0.8F}});
  const std::vector<float> upstream{1, -2, 0.5F, 1.5F, -1, 2};
  for (const bool normalize : {false, true}) {
    const Routed routed(logits, 2, normalize, 1);
    const TestMatrix grad(1, 4);
    run(RouteBackward{logits, routed.experts.data(), routed.weights.data(), upstream.data(), &upstream[2], 2,
                      normalize, grad},
        Cpu{});
    expect_slope(logits, grad.values(), upstream, [&] {
      const Routed moved(logits, 2, normalize, 1);
      std::vector<float> outputs = moved.weights;
      outputs.insert(outputs.end(), moved.load->at<float>(0, 4), moved.load->at<float>(0, 8));
      return outputs;
    });
  }
}

struct Plan {
  static constexpr int32_t kUnwritten = -7;
  Ints offsets;
  Ints slot_of_pair;
  Ints pair_of_slot;
  Ints token_of_slot;
  Ints by_size;

  Plan(const Ints& chosen, int64_t top_k, int64_t first_expert, int64_t experts)
      : offsets(experts + 1, kUnwritten),
        slot_of_pair(chosen.size(), kUnwritten),
        pair_of_slot(slots_for(std::ssize(chosen), experts), kUnwritten),
        token_of_slot(pair_of_slot),
        by_size(experts, kUnwritten) {
    Ints scratch(kMaxSortChunks * experts, kUnwritten);
    run(SortByExpert{chosen.data(), std::ssize(chosen), top_k, first_expert, experts, offsets.data(),
                     slot_of_pair.data(), pair_of_slot.data(), token_of_slot.data(), by_size.data(),
                     scratch.data()},
        Cpu{});
  }
};

TEST(SortByExpert, SortsLocalPairsStablyIntoAlignedGroups) {
  const Plan plan({4, 2, 1, 4, -1, 5}, 2, /*first_expert=*/2, /*experts=*/3);
  EXPECT_THAT(plan.offsets, ElementsAre(0, 16, 16, 32));
  EXPECT_THAT(plan.by_size, ElementsAre(0, 2, 1));
  EXPECT_THAT(plan.slot_of_pair, ElementsAre(16, 0, -1, 17, -1, -1));
  Ints pairs(plan.pair_of_slot.size(), -1);
  Ints tokens = pairs;
  std::tie(pairs[0], pairs[16], pairs[17]) = std::tuple(1, 0, 3);
  std::tie(tokens[0], tokens[16], tokens[17]) = std::tuple(0, 0, 1);
  EXPECT_EQ(plan.pair_of_slot, pairs);
  EXPECT_EQ(plan.token_of_slot, tokens);
}

TEST(SortByExpert, TheWorstRoutingJustFits) {
  const Plan plan({0, 1, 2}, 1, 0, 3);
  EXPECT_EQ(plan.offsets.back(), std::ssize(plan.pair_of_slot));
}

TEST(SortByExpert, NoPairsLeaveEveryGroupEmpty) {
  const Plan plan({}, 2, 0, 3);
  EXPECT_THAT(plan.offsets, Each(0));
  EXPECT_THAT(plan.token_of_slot, Each(-1));
}

}  // namespace
}  // namespace tigon
