#pragma once

#include "core/access.h"
#include "kernels/add/add.h"

namespace tigon {

template <class A>
struct AddPack {
  Add op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const float scale = op.scale != nullptr ? *op.scale : 1.0F;
    Floats<A::width> sum{};
    if (op.b.present()) sum = A::load(op.b, row, col);
    const auto a = A::load(op.a, row, col);
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) sum[i] += scale * a[i];
    A::store(op.out, row, col, sum);
  }
};

template <class Backend>
void run_loops(const Add& op, const Backend& backend) {
  with_access({op.a, op.b, op.out}, [&]<class A>(A) {
    for_each_pack<A::width>(backend, op.out.rows, op.out.cols, AddPack<A>{op});
  });
}

}  // namespace tigon
