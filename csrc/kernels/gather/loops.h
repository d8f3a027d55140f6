#pragma once

#include "core/access.h"
#include "kernels/gather/gather.h"

namespace tigon {

template <class A>
struct GatherPack {
  GatherRows op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    Floats<A::width> sum{};
    if (op.base.present()) sum = A::load(op.base, row, col);
    for (int64_t tap = row * op.taps; tap < (row + 1) * op.taps; ++tap) {
      const int32_t index = op.index[tap];
      if (index < 0) continue;
      const bool inside = index < op.source.rows;
      const float weight = op.weights != nullptr ? op.weights[tap] : 1.0F;
      const auto source = inside ? A::load(op.source, index, col) : Floats<A::width>{};
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) sum[i] += (inside ? weight : NAN) * source[i];
    }
    A::store(op.out, row, col, sum);
  }
};

template <class A>
struct ScatterPack {
  ScatterRows op;

  TIGON_INLINE void operator()(int64_t first, int64_t col) const {
    const int32_t index = op.sorted_index[first];
    if (index < 0 || index >= op.table.rows || (first > 0 && op.sorted_index[first - 1] == index)) return;
    auto sum = A::load(op.table, index, col);
    for (int64_t next = first; next < op.rows.rows * op.taps && op.sorted_index[next] == index; ++next) {
      const int64_t tap = op.order[next];
      const float weight = op.weights != nullptr ? op.weights[tap] : 1.0F;
      const auto row = A::load(op.rows, tap / op.taps, col);
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) sum[i] += weight * row[i];
    }
    A::store(op.table, index, col, sum);
  }
};

template <class Backend>
void run_loops(const GatherRows& op, const Backend& backend) {
  with_access({op.source, op.base, op.out}, [&]<class A>(A) {
    for_each_pack<A::width>(backend, op.out.rows, op.out.cols, GatherPack<A>{op});
  });
}

template <class Backend>
void run_loops(const ScatterRows& op, const Backend& backend) {
  with_access({op.rows, op.table}, [&]<class A>(A) {
    for_each_pack<A::width>(backend, op.rows.rows * op.taps, op.rows.cols, ScatterPack<A>{op});
  });
}

}  // namespace tigon
