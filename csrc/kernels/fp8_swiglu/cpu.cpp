#include "core/threads.h"
#include "kernels/fp8_swiglu/slab.h"

namespace tigon {

void run(const SwigluToFp8& op, const Cpu& cpu) {
  const Matrix& values = op.result.values;
  with_direction(op, [&]<class Backward, class Folds>(Backward, Folds) {
    parallel(cpu, op.x.rows / kSlabRows, kSlabRows * op.x.cols, [&](int64_t index) {
      const int64_t first = index * kSlabRows;
      float peaks[2 * kSlabRows];
      const SwigluSlab<AlignedAccess, AlignedAccess, Backward::value> slab{
          op, first, values.block(first, 0, kSlabRows, values.cols), peaks};
      for (int place = 0; place < kSlabRows; ++place)
        slab.is_live() ? slab.compute_row(SoloTeam{}, place) : slab.skip_row(place);
      for (int col = 0; slab.is_live() && col < values.cols; col += kPatchCols)
        slab.template encode_patch<Folds::value>(col);
    });
  });
}

}  // namespace tigon
