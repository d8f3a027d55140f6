// The update of a tensor that has an FP8 copy. A thread takes one patch of a slab.
#pragma once

#include "kernels/adamw/update.h"
#include "kernels/fp8/slab_patch.h"

namespace tigon {

constexpr int kChunkPatches = kOptimizerChunk / kPatchElements;

// The patch's rows wait in `held`, `spacing` apart, because registers could hold them only if the update were
// unrolled 16 times.
TIGON_INLINE void update_patch(const CopiedTensor& tensor, const AdamwSettings& settings, int64_t index,
                               PatchRow* held, int spacing) {
  const int64_t slab = index * kPatchCols / tensor.cols;
  const int64_t col = index * kPatchCols % tensor.cols;
  const float inverse = power_of_two(-scale_exponent(tensor.peaks[slab * kSlabRows / tensor.rows_per_peak]));
  const AdamwUpdate update(tensor, settings);
  const bool changes = is_usable(settings);
  float peak = 0.0F;
  int64_t at = slab * kSlabRows * tensor.cols + col;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int place = 0; place < kSlabRows * spacing; place += spacing, at += tensor.cols) {
    const auto values =
        changes ? update.pack(at) : AlignedAccess::load({tensor.parameter, tensor.parameter_dtype}, 0, at);
    TIGON_UNROLL
    for (int i = 0; i < kPatchCols; ++i) raise_peak(peak, values[i]);
    const PatchRow codes = encode_row(values, inverse);
    held[place] = codes;
    store_whole(tensor.rows + at, codes);
  }
  tensor.patch_peaks[index] = size_for_peak(peak);
  SlabPatch::of([&](int row) {
    return held[ptrdiff_t{row} * spacing];
  }).store(tensor.slabs, slab, col, tensor.cols);
}

}  // namespace tigon
