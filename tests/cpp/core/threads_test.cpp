#include "core/threads.h"

#include "support.h"

namespace tigon {
namespace {

void run_ranges_in_reverse(int64_t count, int64_t grain, Cpu::Task task, void* context) {
  ASSERT_GE(grain, 1);
  for (int64_t end = count; end > 0; end -= grain) task(larger<int64_t>(0, end - grain), end, context);
}

TEST(Parallel, VisitsEachIndexOnceHoweverItIsSplit) {
  for (const Cpu cpu : {Cpu{}, Cpu{run_ranges_in_reverse}}) {
    for (const int64_t cost : {0, 5000, 1 << 30}) {
      std::vector<int> visits(37);
      parallel(cpu, std::ssize(visits), cost, [&](int64_t i) { ++visits[i]; });
      EXPECT_THAT(visits, testing::Each(1));
    }
  }
}

TEST(ForEachPack, VisitsTheStartOfEveryPack) {
  std::vector<int64_t> positions;
  for_each_pack<8>(Cpu{}, 2, 17, [&](int64_t row, int64_t col) { positions.push_back(100 * row + col); });
  EXPECT_THAT(positions, testing::ElementsAre(0, 8, 16, 100, 108, 116));
}

}  // namespace
}  // namespace tigon
