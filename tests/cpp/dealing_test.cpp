#include "batch/dealing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "kernels/address/address.h"

namespace tigon {
namespace {

TEST(Dealing, GivesEachRoundAndEachRankAboutTheSame) {
  constexpr int64_t kRanks = 8;
  constexpr int64_t kSize = 4;
  constexpr int64_t kRounds = 3;
  std::mt19937 random(0);
  std::vector<int64_t> costs(kRanks * kSize * kRounds);
  for (int64_t& cost : costs) cost = 100 + static_cast<int64_t>(random() % 2000);

  const Indices places = deal_units(costs, kRanks, kSize);

  std::vector<int64_t> totals(kRanks * kRounds);
  for (size_t unit = 0; unit < costs.size(); ++unit) totals.at(places[unit]) += costs[unit];
  for (int32_t place = 0; place < kRanks * kRounds; ++place)
    EXPECT_EQ(std::ranges::count(places, place), kSize);
  EXPECT_LT(std::ranges::max(totals), std::ranges::min(totals) * 110 / 100);
}

TEST(Dealing, PutsLikeWithLikeAndTurnsBack) {
  EXPECT_EQ(deal_units(std::vector<int64_t>{1, 9, 2, 8}, 2, 1), (Indices{2, 0, 3, 1}));
}

TEST(Dealing, SpreadsAShortStepOverAllRanks) {
  EXPECT_EQ(deal_units(std::vector<int64_t>{5, 4, 3}, 4, 8), (Indices{0, 1, 2}));
  EXPECT_TRUE(deal_units({}, 4, 8).empty());
  EXPECT_THROW(deal_units({}, 0, 8), std::invalid_argument);
}

TEST(Address, SendsATokenOnceToEachOtherPeerWithItsExperts) {
  const std::vector<int32_t> chosen{3, 4, 1, 6, -1, -1};  // from 1, two on each of three peers
  const std::vector<float> weights{0.5F, 0.25F, 0.75F, 0.125F, 0, 0};
  Indices parcels(9);
  std::vector<float> tickets(36);
  std::vector<float> tallies(36);

  run(Address{chosen.data(), weights.data(), 3, 2, 1, 2, 3, 0, 2, parcels.data(), tickets.data(),
              tallies.data()},
      Cpu{});

  EXPECT_EQ(parcels, (Indices{-1, 1, -1, -1, -1, 2, -1, -1, -1}));
  EXPECT_EQ(std::vector(tickets.begin() + 4, tickets.begin() + 8), (std::vector{0.5F, 0.25F, 1.0F, 2.0F}));
  EXPECT_EQ(std::vector(tickets.begin() + 20, tickets.begin() + 24),
            (std::vector{0.75F, 0.125F, 0.0F, 2.0F}));
  EXPECT_EQ(std::vector(tallies.begin() + 4, tallies.begin() + 8), (std::vector{1.0F, 2.0F, 0.0F, 0.0F}));
}

}  // namespace
}  // namespace tigon
