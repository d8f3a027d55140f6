#include "core/threads.h"
#include "kernels/fp8_swiglu/tile.h"
#include "kernels/fp8_swiglu/with_amax.h"

namespace tigon {

void run(const SwigluToFp8& op, const Cpu& cpu) {
  const Matrix& values = op.result.values;
  with_direction(op, [&]<class Backward, class Prescales>(Backward, Prescales) {
    parallel(cpu, op.x.rows / kFp8TileRows, kFp8TileRows * op.x.cols, [&](int64_t index) {
      const int64_t first_row = index * kFp8TileRows;
      float amaxes[2 * kFp8TileRows];
      const SwigluTile<AlignedAccess, AlignedAccess, Backward::value> tile{
          op, first_row, values.block(first_row, 0, kFp8TileRows, values.cols), amaxes};
      for (int tile_row = 0; tile_row < kFp8TileRows; ++tile_row)
        tile.is_valid() ? tile.compute_row(SoloTeam{}, tile_row) : tile.skip_row(tile_row);
      for (int col = 0; tile.is_valid() && col < values.cols; col += kFp8FragmentCols)
        tile.template cast_fragment<Prescales::value>(col);
    });
  });
}

void run(const SwigluWithAmax& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
