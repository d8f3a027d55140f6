#include "batch/balancing.h"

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

TEST(Address, SeatsLightVisitsInTheFirstWaveAndAllOthersInTheSecond) {
  // From 1, two on each of three peers. Token 0 is heavy, and token 3 finds the first wave full.
  const std::vector<int32_t> chosen{3, 4, 1, 6, -1, -1, 5, 2};
  const std::vector<float> weights{0.5F, 0.25F, 0.75F, 0.125F, 0, 0, 1.0F, 2.0F};
  const Visits visits{chosen.data(), 4, 2, 1, 2, 3, 0, /*lead=*/1, /*light=*/1};
  Indices parcels(12);
  run(Address{visits, parcels.data()}, Cpu{});
  EXPECT_EQ(parcels, (Indices{-1, 3, -1, -1, -1, 4, -1, -1, -1, -1, -1, 4}));

  const Indices offsets{0, 0, 0, 0, 16, 32, 32};
  Indices seats{-1, 0, -1, -1, -1, 16, -1, -1, -1, -1, -1, 17};
  Indices tokens(visits.most_seats(), -1);
  std::vector<float> tickets(4 * tokens.size());
  std::vector<float> tallies(24);
  run(Seat{visits, weights.data(), offsets.data(), seats.data(), tokens.data(), tickets.data(),
           tallies.data()},
      Cpu{});

  EXPECT_EQ(seats, (Indices{-1, 2, -1, -1, -1, 1, -1, -1, -1, -1, -1, 18}));
  EXPECT_EQ((Indices{tokens[0], tokens[1], tokens[2], tokens[18]}), (Indices{-1, 1, 0, 3}));
  EXPECT_EQ(std::vector(tickets.begin() + 4, tickets.begin() + 12),
            (std::vector{0.75F, 0.125F, 0.0F, 2.0F, 0.5F, 0.25F, 1.0F, 2.0F}));
  std::vector<float> counts(6);
  for (size_t i = 0; i < tallies.size(); ++i) counts[i % 6] += tallies[i];
  EXPECT_EQ(counts, (std::vector<float>{0, 0, 16, 2, 15, 1}));
}

}  // namespace
}  // namespace tigon
