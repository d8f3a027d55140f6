// The memory that the blocks of dense.cpp save and allocate.
#pragma once

#include <algorithm>

#include "kernels/mxfp8/mxfp8.h"
#include "layers/footprint.h"

namespace tigon {

// Returns what a trained FP8 projection saves of an input: its columnwise data, and outside MXFP8 its amaxes.
inline int64_t fp8_input_bytes(const LayerShape& layer, int64_t rows, int64_t width) {
  if (!layer.saves_fp8_inputs) return 0;
  return layer.is_mxfp8 ? MxLayout{rows, width}.bytes(/*is_columnwise=*/true) : rows * (width + kWordBytes);
}

// Returns what a norm saves: its input, and two moments for each row.
inline int64_t norm_bytes(const LayerShape& layer, int64_t rows) {
  return layer.bytes(rows * layer.width) + 2 * rows * kWordBytes;
}

// Returns what FP8 adds to the backward pass of two projections around an activation, with the weights that
// it quantises for that pass. Each of `matrices` experts has its own weights, and `transposed` FP8 values are
// written for the wgrad GEMMs.
inline int64_t fp8_working_bytes(const LayerShape& layer, int64_t rows, int64_t matrices,
                                 int64_t transposed) {
  if (!layer.mlp_in_fp8) return 0;
  const int64_t wide = layer.first_gemm_width();
  const int64_t weights = matrices * layer.width * (wide + layer.inner_width);
  const int64_t fp8_data = layer.fp8_bytes(weights + rows * wide + (layer.saves_fp8_inputs ? transposed : 0));
  // Emulated FP8 GEMMs dequantise their operands again.
  if (layer.emulates_fp8) return fp8_data + 2 * (weights + rows * (wide + layer.width));
  // torch's scaled GEMMs write a wgrad to a buffer, from which it is added to the gradient.
  return fp8_data + (layer.kernel_path == KernelPath::hopper || !layer.saves_fp8_inputs ? 0 : 2 * weights);
}

// The other blocks' backward passes allocate more than these two do.
inline Footprint norm_linear_footprint(const LayerShape& layer) {
  return {norm_bytes(layer, layer.rows) +
          (layer.mixer_in_fp8 ? fp8_input_bytes(layer, layer.rows, layer.width) : 0)};
}

// The input is `width` wide. It costs nothing if the mixer has saved it, unless rows have been dropped since.
inline Footprint linear_footprint(const LayerShape& layer, int64_t width, bool is_saved_by_mixer) {
  if (layer.mixer_saves_fp8_inputs()) return {fp8_input_bytes(layer, layer.output_rows(), width)};
  return {is_saved_by_mixer && layer.unread_rows == 0 ? 0 : layer.bytes(layer.output_rows() * width)};
}

inline Footprint mlp_footprint(const LayerShape& layer, bool recomputes) {
  const int64_t rows = layer.output_rows();
  const int64_t wide = rows * layer.first_gemm_width();
  const auto fp8_input = [&](int64_t width) {
    return layer.mlp_in_fp8 ? fp8_input_bytes(layer, rows, width) : 0;
  };
  const int64_t saved_for_down = layer.bytes(wide) + fp8_input(layer.inner_width);
  const int64_t saved = norm_bytes(layer, rows) + fp8_input(layer.width) + saved_for_down;
  const int64_t in_down = layer.bytes(wide + rows * layer.inner_width) +
                          (layer.mlp_in_fp8 ? 2 * layer.fp8_bytes(rows * layer.width) : 0);
  const int64_t in_up = layer.bytes(wide + 2 * rows * layer.width) + fp8_working_bytes(layer, rows, 1, wide);
  if (!recomputes) return {saved, std::max(in_down, in_up)};
  // The caller does not hold what has been recomputed, so down's part of it is freed before up's pass.
  const int64_t input = layer.bytes(rows * layer.width);
  return {input, saved - input + std::max(in_down, in_up - saved_for_down)};
}

// Returns what `saves_inputs` adds: the first norm's output, and an MLP's normed and activated rows. Under
// tensor parallelism, these blocks do not run.
inline int64_t projection_input_bytes(const LayerShape& layer) {
  if (layer.gathered_rows > 0) return 0;
  return layer.bytes(layer.rows * (layer.width + (layer.experts > 0 ? 0 : layer.width + layer.inner_width)));
}

}  // namespace tigon
