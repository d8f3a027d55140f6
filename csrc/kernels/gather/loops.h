#pragma once

#include "core/access.h"
#include "kernels/gather/gather.h"

namespace tigon {

// Each load depends on its index. To have more loads in flight, a thread takes one pack from each of the
// kParts parts of a row.
template <class A, int kParts>
struct GatherPacks {
  GatherRows op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const int64_t part_cols = op.out.cols / kParts;
    Floats<A::width> sums[kParts]{};
    if (op.base.present()) {
      TIGON_UNROLL
      for (int part = 0; part < kParts; ++part) sums[part] = A::load(op.base, row, col + part * part_cols);
    }
    for (int64_t entry = row * op.fan_in; entry < (row + 1) * op.fan_in; ++entry) {
      const int32_t index = op.index[entry];
      if (index < 0) continue;
      const bool inside = index < op.source.rows;
      const float weight = op.weights != nullptr ? op.weights[entry] : 1.0F;
      Floats<A::width> sources[kParts]{};
      if (inside) {
        TIGON_UNROLL
        for (int part = 0; part < kParts; ++part)
          sources[part] = A::load(op.source, index, col + part * part_cols);
      }
      TIGON_UNROLL
      for (int part = 0; part < kParts; ++part) {
        TIGON_UNROLL
        for (int i = 0; i < A::width; ++i) sums[part][i] += (inside ? weight : NAN) * sources[part][i];
      }
    }
    TIGON_UNROLL
    for (int part = 0; part < kParts; ++part) A::store(op.out, row, col + part * part_cols, sums[part]);
  }
};

template <class A>
struct ScatterPack {
  ScatterRows op;

  TIGON_INLINE void operator()(int64_t first, int64_t col) const {
    const int32_t index = op.sorted_index[first];
    if (index < 0 || index >= op.table.rows || (first > 0 && op.sorted_index[first - 1] == index)) return;
    auto sum = A::load(op.table, index, col);
    for (int64_t next = first; next < op.rows.rows * op.fan_in && op.sorted_index[next] == index; ++next) {
      const int64_t entry = op.order[next];
      const float weight = op.weights != nullptr ? op.weights[entry] : 1.0F;
      const auto row = A::load(op.rows, entry / op.fan_in, col);
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) sum[i] += weight * row[i];
    }
    A::store(op.table, index, col, sum);
  }
};

template <class Backend>
void run_loops(const GatherRows& op, const Backend& backend) {
  with_access({op.source, op.base, op.out}, [&]<class A>(A) {
    constexpr int kParts = std::is_same_v<A, TunedAccess> ? 2 : 1;
    constexpr int64_t kCacheLine = 64;  // in elements
    if (op.out.cols % (kParts * kCacheLine) == 0)
      return for_each_pack<A::width>(backend, op.out.rows, op.out.cols / kParts, GatherPacks<A, kParts>{op});
    for_each_pack<A::width>(backend, op.out.rows, op.out.cols, GatherPacks<A, 1>{op});
  });
}

template <class Backend>
void run_loops(const ScatterRows& op, const Backend& backend) {
  with_access({op.rows, op.table}, [&]<class A>(A) {
    for_each_pack<A::width>(backend, op.rows.rows * op.fan_in, op.rows.cols, ScatterPack<A>{op});
  });
}

}  // namespace tigon
