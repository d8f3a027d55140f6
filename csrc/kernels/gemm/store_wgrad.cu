#include "core/access.h"
#include "core/launch.cuh"
#include "kernels/gemm/store_wgrad.h"

namespace tigon {
namespace {

template <class A>
struct StorePack {
  StoreGroupedWgrad op;
  int64_t group_height;

  __device__ void operator()(int64_t row, int64_t col) const {
    const int32_t* offsets = op.groups.offsets + row / group_height;
    const bool is_empty = offsets[0] == offsets[1];
    if (is_empty && op.accumulate) return;
    Floats<A::width> sum{};
    if (!is_empty) sum = A::load(op.wgrad, row, col);
    if (op.accumulate) {
      const auto before = A::load(op.out, row, col);
#pragma unroll
      for (int i = 0; i < A::width; ++i) sum[i] += before[i];
    }
    A::store(op.out, row, col, sum);
  }
};

}  // namespace

void run(const StoreGroupedWgrad& op, const Gpu& gpu) {
  with_access({op.wgrad, op.out}, [&]<class A>(A) {
    for_each_pack<A::width>(gpu, op.out.rows, op.out.cols, StorePack<A>{op, op.out.rows / op.groups.count});
  });
}

}  // namespace tigon
