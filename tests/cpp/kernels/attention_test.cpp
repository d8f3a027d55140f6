#include "kernels/attention/attention.h"

#include "support.h"

namespace tigon {
namespace {

TEST(Attention, EqualScoresAverageTheVisibleValuesOfTheSequence) {
  const TestMatrix zeros(Rows(4, {0}));
  const TestMatrix v(Rows{{1}, {2}, {6}, {100}});
  const std::vector<int32_t> cu_seqlens{0, 3, 3, 4};
  const TestMatrix out(4, 1);
  std::vector<float> lse(4, NAN);
  Attention op{zeros, zeros, v, cu_seqlens.data(), 3, 1, 1, /*causal=*/true, out, lse.data()};
  run(op, Cpu{});
  EXPECT_THAT(out.values(), near({1, 1.5F, 3, 100}));
  EXPECT_THAT(lse, near({0, std::log(2.0F), std::log(3.0F), 0}));
  op.causal = false;
  run(op, Cpu{});
  EXPECT_THAT(out.values(), near({3, 3, 3, 100}));
}

TEST(Attention, AdjacentQueryHeadsShareAKvHead) {
  const std::vector<int32_t> cu_seqlens{0, 1};
  const TestMatrix out(1, 4);
  std::vector<float> lse(4);
  run(Attention{TestMatrix(varied(1, 4)), TestMatrix(varied(1, 2)), TestMatrix(Rows{{5, 7}}),
                cu_seqlens.data(), 1, 1, 1, true, out, lse.data()},
      Cpu{});
  EXPECT_THAT(out.values(), near({5, 5, 7, 7}));
}

TEST(Attention, BackwardMatchesFiniteDifferences) {
  const TestMatrix q(varied(6, 12));
  const TestMatrix k(varied(6, 6, 1), DType::f32, 2);
  const TestMatrix v(varied(6, 6, 2));
  const TestMatrix grad_out(varied(6, 12, 3));
  const std::vector<int32_t> cu_seqlens{0, 1, 1, 6};
  for (const bool causal : {false, true}) {
    const TestMatrix out(6, 12);
    std::vector<float> lse(24);
    const Attention op{q, k, v, cu_seqlens.data(), 3, 3, 0.6F, causal, out, lse.data()};
    const auto forward = [&] {
      run(op, Cpu{});
      return out.values();
    };
    forward();
    const TestMatrix grad_q(6, 12);
    const TestMatrix grad_k(6, 6);
    const TestMatrix grad_v(6, 6);
    run(AttentionBackward{op, grad_out, grad_q, grad_k, grad_v}, Cpu{});
    expect_slope(q, grad_q.values(), grad_out.values(), forward);
    expect_slope(k, grad_k.values(), grad_out.values(), forward);
    expect_slope(v, grad_v.values(), grad_out.values(), forward);
  }
}

}  // namespace
}  // namespace tigon
