#include <vector>

#include "core/access.h"
#include "core/threads.h"
#include "kernels/column_sum/column_sum.h"

namespace tigon {

void run(const ColumnSum& op, const Cpu& cpu) {
  const int64_t height = ceil_div(op.x.rows, op.out.rows);
  parallel(cpu, op.out.rows, height * op.x.cols, [&](int64_t slice) {
    std::vector<double> sums(op.x.cols);
    for (int64_t row = slice * height; row < smaller(op.x.rows, (slice + 1) * height); ++row) {
      for (int64_t col = 0; col < op.x.cols; ++col) sums[col] += element(op.x, row, col);
    }
    for (int64_t col = 0; col < op.x.cols; ++col) {
      const float before = op.accumulate ? element(op.out, slice, col) : 0.0F;
      set_element(op.out, slice, col, static_cast<float>(before + sums[col]));
    }
  });
}

void run(const ColumnSumPair& op, const Cpu& cpu) {
  for (const ColumnSum& sum : op.sums) run(sum, cpu);
}

}  // namespace tigon
