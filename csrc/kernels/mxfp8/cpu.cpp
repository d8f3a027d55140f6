#include "core/threads.h"
#include "kernels/mxfp8/tile.h"

namespace tigon {
namespace {

template <class T>
void cast_to_mxfp8(const CastToMxfp8& op, const Cpu& cpu) {
  const int64_t across = op.layout.col_tiles;
  parallel(cpu, op.layout.row_tiles * across, int64_t{kMxTile} * kMxTile, [&](int64_t index) {
    alignas(16) T staged[MxTileQuantizer<T>::kStagedElements];
    const MxTileQuantizer<T> tile(op, static_cast<int>(index / across), static_cast<int>(index % across),
                                  staged);
    if (!tile.has_work()) return;
    tile.stage(SoloTeam{});
    tile.quantize(SoloTeam{});
  });
}

}  // namespace

void run(const TileGroups& op, const Cpu& cpu) { run_loops(op, cpu); }
void run(const CastToMxfp8& op, const Cpu& cpu) {
  op.values.dtype == DType::bf16 ? cast_to_mxfp8<BFloat16>(op, cpu) : cast_to_mxfp8<float>(op, cpu);
}
void run(const CastFromMxfp8& op, const Cpu& cpu) { run_loops(op, cpu); }

}  // namespace tigon
