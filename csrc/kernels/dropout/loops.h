#pragma once

#include "core/access.h"
#include "kernels/dropout/dropout.h"

namespace tigon {

template <class A>
struct DropoutPack {
  Dropout op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    constexpr uint32_t kGoldenRatio = 0x9e3779b9U;
    constexpr float kRandomRange = 1 << 24;
    const uint32_t key = hash_bits(hash_bits(*op.seed) + hash_bits(static_cast<uint32_t>(row)));
    const auto threshold = static_cast<uint32_t>(op.rate * kRandomRange);
    const float scale = 1.0F / (1.0F - op.rate);
    const auto x = A::load(op.x, row, col);
    Floats<A::width> sum{};
    if (op.base.present()) sum = A::load(op.base, row, col);
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) {
      const uint32_t random = hash_bits(key ^ (static_cast<uint32_t>(col + i) * kGoldenRatio)) >> 8;
      sum[i] += random >= threshold ? scale * x[i] : 0.0F;
    }
    A::store(op.out, row, col, sum);
  }
};

template <class Backend>
void run_loops(const Dropout& op, const Backend& backend) {
  with_access({op.x, op.base, op.out}, [&]<class A>(A) {
    for_each_pack<A::width>(backend, op.out.rows, op.out.cols, DropoutPack<A>{op});
  });
}

}  // namespace tigon
