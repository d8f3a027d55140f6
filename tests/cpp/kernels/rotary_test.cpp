#include "kernels/rotary/rotary.h"

#include "support.h"

namespace tigon {
namespace {

TEST(RotaryTable, EachFrequencyFollowsItsAxis) {
  const std::vector<int32_t> positions{1, 2, 10, 20};
  const std::vector<float> frequencies{1, 0.25F};
  const std::vector<int32_t> axis{0, 1};
  const TestMatrix table(2, 4);
  run(RotaryTable{positions.data(), 2, frequencies.data(), axis.data(), 1, table}, Cpu{});
  EXPECT_THAT(table.values(), near({std::cos(1.0F), std::cos(2.5F), std::sin(1.0F), std::sin(2.5F),
                                    std::cos(2.0F), std::cos(5.0F), std::sin(2.0F), std::sin(5.0F)}));
}

TEST(RotaryTable, AnUnknownAxisGivesNan) {
  const int32_t one = 1;
  const float frequency = 1;
  const TestMatrix table(Rows{{0, 0}});
  run(RotaryTable{&one, 1, &frequency, &one, 1, table}, Cpu{});
  EXPECT_THAT(table.values(), testing::Each(testing::IsNan()));
}

TEST(Rotate, PairsEachElementWithTheOneHalfAHeadAway) {
  const TestMatrix qk(Rows{{1, 2, 3, 4, 5, 6, 7, 8}});
  // The four angles are 0, 90, 180 and 270 degrees.
  const TestMatrix table(Rows{{1, 0, -1, 0, 0, 1, 0, -1}});
  const TestMatrix out(1, 8);
  run(RotateForward{{.qk = qk, .table = table, .q_heads = 1, .head_dim = 8}, out}, Cpu{});
  EXPECT_THAT(out.values(), testing::ElementsAre(1, -6, -3, 8, 5, 2, -7, -4));
}

TEST(Rotate, BackwardMatchesFiniteDifferencesThroughBothNorms) {
  const TestMatrix qk(varied(3, 24));
  const TestMatrix q_weight(varied(1, 8, 1));
  const TestMatrix k_weight(varied(1, 8, 2));
  const TestMatrix table(varied(3, 8, 3));
  const Rotation rotation{qk, q_weight, k_weight, table, 2, 8, 1e-3F};
  const auto forward = [&] {
    const TestMatrix out(3, 24);
    run(RotateForward{rotation, out}, Cpu{});
    return out.values();
  };
  const TestMatrix grad_out(varied(3, 24, 4));
  const TestMatrix grad_qk(3, 24);
  const TestMatrix partials(1, 16);
  run(RotateBackward{rotation, grad_out->block(0, 0, 3, 16), grad_out->block(0, 16, 3, 8), grad_qk, partials},
      Cpu{});
  const std::vector<float> grad_weights = partials.values();
  expect_slope(qk, grad_qk.values(), grad_out.values(), forward);
  expect_slope(q_weight, {grad_weights.begin(), grad_weights.begin() + 8}, grad_out.values(), forward);
  expect_slope(k_weight, {grad_weights.begin() + 8, grad_weights.end()}, grad_out.values(), forward);
}

}  // namespace
}  // namespace tigon
