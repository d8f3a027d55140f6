// The AdamW update of a tensor that has an FP8 copy. Each thread updates one fragment of an FP8 tile.
#pragma once

#include "kernels/adamw/update.h"
#include "kernels/fp8/fragment.h"

namespace tigon {

constexpr int kFragmentsPerChunk = kOptimizerChunk / kFp8FragmentElements;

// The fragment's FP8 rows are staged in `staged_rows`, `stride` apart, because registers could hold them only
// if the update were unrolled 16 times.
TIGON_INLINE void update_fragment(const AdamwFp8Tensor& tensor, const AdamwSettings& settings, int64_t index,
                                  Fp8FragmentRow* staged_rows, int stride) {
  const int64_t tile = index * kFp8FragmentCols / tensor.cols;
  const int64_t col = index * kFp8FragmentCols % tensor.cols;
  const float inverse_scale =
      power_of_two(-scale_exponent(tensor.amaxes[tile * kFp8TileRows / tensor.rows_per_amax]));
  const AdamwUpdate update(tensor, settings);
  const bool updates = has_finite_norm(settings);
  float amax = 0.0F;
  int64_t element = tile * kFp8TileRows * tensor.cols + col;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int slot = 0; slot < kFp8TileRows * stride; slot += stride, element += tensor.cols) {
    const auto values = updates ? update.update_pack(element)
                                : AlignedAccess::load({tensor.parameter, tensor.parameter_dtype}, 0, element);
    TIGON_UNROLL
    for (int i = 0; i < kFp8FragmentCols; ++i) update_amax(amax, values[i]);
    const Fp8FragmentRow data = encode_row(values, inverse_scale);
    staged_rows[slot] = data;
    store_vectorized(tensor.rowwise + element, data);
  }
  tensor.fragment_amaxes[index] = magnitude_for_amax(amax);
  if (tensor.columnwise == nullptr) return;
  Fp8Fragment::of([&](int row) {
    return staged_rows[ptrdiff_t{row} * stride];
  }).store(tensor.columnwise, tile, col, tensor.cols);
}

}  // namespace tigon
