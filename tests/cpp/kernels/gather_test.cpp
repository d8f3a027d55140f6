#include "kernels/gather/gather.h"

#include "support.h"

namespace tigon {
namespace {

using testing::ElementsAre;
using testing::IsNan;

TEST(GatherRows, AddsWeightedRowsToItsBaseInPlace) {
  const TestMatrix source(Rows{{1, 2}, {10, 20}}, DType::bf16, 1);
  const TestMatrix base(Rows{{100, 100}, {200, 200}});
  const std::vector<int32_t> index{0, 1, -1, 1};
  const std::vector<float> weights{2, 0.5F, NAN, -1};
  run(GatherRows{source, index.data(), 2, weights.data(), base, base}, Cpu{});
  EXPECT_THAT(base.values(), ElementsAre(107, 114, 190, 180));
}

TEST(GatherRows, NoRowGivesZeroAndARowPastTheEndGivesNan) {
  const std::vector<int32_t> index{-1, 0, 1};
  const TestMatrix out(Rows{{9}, {9}, {9}});
  run(GatherRows{.source = TestMatrix(Rows{{5}}), .index = index.data(), .out = out}, Cpu{});
  EXPECT_THAT(out.values(), ElementsAre(0, 5, IsNan()));
}

TEST(ScatterRows, SumsRepeatsAndSkipsIndicesOutsideTheTable) {
  const TestMatrix rows(Rows{{1}, {10}, {100}});
  const TestMatrix table(Rows{{1000}, {2000}, {3000}, {4000}});
  // These are the indices {2, 0}, {-1, 2}, {3, 2}, sorted.
  const std::vector<int32_t> sorted{-1, 0, 2, 2, 2, 3};
  const std::vector<int64_t> order{2, 1, 0, 3, 5, 4};
  const std::vector<float> weights{1, 2, 3, 4, 5, 6};
  run(ScatterRows{rows, sorted.data(), order.data(), 2, weights.data(), table->block(0, 0, 3, 1)}, Cpu{});
  EXPECT_THAT(table.values(), ElementsAre(1002, 2000, 3641, 4000));
}

}  // namespace
}  // namespace tigon
