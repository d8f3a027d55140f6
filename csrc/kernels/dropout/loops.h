#pragma once

#include "core/access.h"
#include "kernels/dropout/dropout.h"
#include "kernels/dropout/mask.h"

namespace tigon {

template <class A>
struct DropoutPack {
  Dropout op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const DropoutMask mask(op.rate);
    const uint32_t row_key = DropoutMask::row_key(*op.seed, row);
    const float scale = 1.0F / (1.0F - op.rate);
    const auto x = A::load(op.x, row, col);
    Floats<A::width> sum{};
    if (op.base.present()) sum = A::load(op.base, row, col);
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i)
      sum[i] += mask.keeps(row_key, DropoutMask::column_key(col + i)) ? scale * x[i] : 0.0F;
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
