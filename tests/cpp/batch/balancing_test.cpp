#include "batch/balancing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "kernels/dispatch_layout/dispatch_layout.h"

namespace tigon {
namespace {

TEST(Balancing, EqualizesTheCostOfRoundsAndOfRanks) {
  constexpr int64_t kRanks = 8;
  constexpr int64_t kSize = 4;
  constexpr int64_t kRounds = 3;
  std::mt19937 random(0);
  std::vector<int64_t> costs(kRanks * kSize * kRounds);
  for (int64_t& cost : costs) cost = 100 + static_cast<int64_t>(random() % 2000);

  const Indices assignment = balance_micro_batches(costs, kRanks, kSize);

  std::vector<int64_t> totals(kRanks * kRounds);
  for (size_t item = 0; item < costs.size(); ++item) totals.at(assignment[item]) += costs[item];
  for (int32_t batch = 0; batch < kRanks * kRounds; ++batch)
    EXPECT_EQ(std::ranges::count(assignment, batch), kSize);
  EXPECT_LT(std::ranges::max(totals), std::ranges::min(totals) * 110 / 100);
}

TEST(Balancing, GroupsSimilarCostsAndReversesEveryOtherRound) {
  EXPECT_EQ(balance_micro_batches(std::vector<int64_t>{1, 9, 2, 8}, 2, 1), (Indices{2, 0, 3, 1}));
}

TEST(Balancing, SpreadsAShortStepOverAllRanks) {
  EXPECT_EQ(balance_micro_batches(std::vector<int64_t>{5, 4, 3}, 4, 8), (Indices{0, 1, 2}));
  EXPECT_TRUE(balance_micro_batches({}, 4, 8).empty());
  EXPECT_THROW(balance_micro_batches({}, 0, 8), std::invalid_argument);
}

TEST(DispatchLayout, FillsTheFixedChunkAndSendsAllOtherTokensInTheRemainder) {
  // Three ranks hold two experts each, numbered from 1. Token 0 has too many choices on its rank for the
  // fixed chunk, and token 3 finds that chunk full.
  const std::vector<int32_t> chosen{3, 4, 1, 6, -1, -1, 5, 2};
  const std::vector<float> weights{0.5F, 0.25F, 0.75F, 0.125F, 0, 0, 1.0F, 2.0F};
  const DispatchShape shape{chosen.data(), 4, 2, 1, 2, 3, 0, /*fixed_slots=*/1, /*max_fixed_choices=*/1};
  Indices buckets(12);
  run(BucketTokens{shape, buckets.data()}, Cpu{});
  EXPECT_EQ(buckets, (Indices{-1, 3, -1, -1, -1, 4, -1, -1, -1, -1, -1, 4}));

  const Indices offsets{0, 0, 0, 0, 16, 32, 32};
  Indices send_slots{-1, 0, -1, -1, -1, 16, -1, -1, -1, -1, -1, 17};
  Indices tokens(shape.max_send_slots(), -1);
  std::vector<float> routing(4 * tokens.size());
  std::vector<float> partial_counts(24);
  run(AssignSendSlots{shape, weights.data(), offsets.data(), send_slots.data(), tokens.data(), routing.data(),
                      partial_counts.data()},
      Cpu{});

  EXPECT_EQ(send_slots, (Indices{-1, 2, -1, -1, -1, 1, -1, -1, -1, -1, -1, 18}));
  EXPECT_EQ((Indices{tokens[0], tokens[1], tokens[2], tokens[18]}), (Indices{-1, 1, 0, 3}));
  EXPECT_EQ(std::vector(routing.begin() + 4, routing.begin() + 12),
            (std::vector{0.75F, 0.125F, 0.0F, 2.0F, 0.5F, 0.25F, 1.0F, 2.0F}));
  std::vector<float> counts(6);
  for (size_t i = 0; i < partial_counts.size(); ++i) counts[i % 6] += partial_counts[i];
  EXPECT_EQ(counts, (std::vector<float>{0, 0, 16, 2, 15, 1}));
}

}  // namespace
}  // namespace tigon
