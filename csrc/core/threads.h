// The CPU's generic loops. core/launch.cuh has the GPU's under the same names, so one functor serves both.
#pragma once

#include "core/arithmetic.h"
#include "core/backend.h"

namespace tigon {

// A team is the threads that cooperate on one row. On the CPU that is a single thread, whose long serial sums
// need double precision.
struct SoloTeam {
  using Sum = double;
  static constexpr int size = 1;
  static int lane() { return 0; }
  static float sum(Sum value) { return static_cast<float>(value); }
  static float max(float value) { return value; }
  static int min(int value) { return value; }
};

// Calls body(i) for i in [0, count). `cost` is roughly the number of elements that one call touches.
template <class Body>
void parallel(const Cpu& cpu, int64_t count, int64_t cost, Body body) {
  constexpr int64_t kMinElementsPerThread = 16384;
  const Cpu::Task task = [](int64_t begin, int64_t end, void* context) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<Body*>(context))(i);
  };
  if (cpu.parallel_for == nullptr) return task(0, count, &body);
  cpu.parallel_for(count, ceil_div(kMinElementsPerThread, larger<int64_t>(cost, 1)), task, &body);
}

// Calls body(row, col) for every kWidth-th column.
template <int kWidth, class Body>
void for_each_pack(const Cpu& cpu, int64_t rows, int64_t cols, const Body& body) {
  parallel(cpu, rows, cols, [&](int64_t row) {
    const Body local = body;  // A copy cannot alias the stores, so its fields stay in registers.
    for (int64_t col = 0; col < cols; col += kWidth) local(row, col);
  });
}

// Calls body(team, row) for every row.
template <class Body>
void for_each_row(const Cpu& cpu, int64_t rows, int64_t cols, const Body& body) {
  parallel(cpu, rows, cols, [&](int64_t row) { body(SoloTeam{}, row); });
}

}  // namespace tigon
