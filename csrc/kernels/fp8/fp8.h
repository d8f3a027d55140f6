// Casts and transposes for the operands of FP8 GEMMs. FP8 tensor cores need K to be the last dimension, so
// there are two layouts:
//   rowwise     [R, C]                  for a GEMM whose K is the columns
//   columnwise  [ceil(R / 16), C, 16]   for a GEMM whose K is the rows
// The columnwise layout is a sequence of "FP8 tiles", each of which is 16 rows, transposed. Zero rows pad the
// last tile. For torch's GEMMs it is instead a plain transpose. C is a multiple of 16, and FP8 data is
// aligned to 16 bytes.
//
// The data is E4M3, and its scale comes from the amax of its row or of its matrix (core/fp8.h). The wgrad
// GEMM sums over rows, so per-row scales cannot be factored out of it. The columnwise data of the output's
// gradient is therefore "prescaled": each row is multiplied by the scale of the input's row, and the whole
// matrix is cast to E5M2 with one scale.
#pragma once

#include "core/backend.h"
#include "core/fp8.h"
#include "core/matrix.h"

namespace tigon {

constexpr int kFp8TileRows = 16;
// A fragment is one thread's part of an FP8 tile. It has all 16 rows of this many columns.
constexpr int kFp8FragmentCols = 8;
constexpr int64_t kFp8FragmentElements = int64_t{kFp8TileRows} * kFp8FragmentCols;

// Describes columnwise data that is a plain transpose, [C, rows]. The default stands for FP8 tiles.
struct PlainTranspose {
  int64_t rows = 0;  // a multiple of 16. Zeros follow the first R.
  int64_t stride = rows;

  // An activation's rows are padded to whole cache lines. Rows that straddle sectors make the transpose take
  // 40% longer, and cuBLAS's wgrad GEMM 25%.
  static PlainTranspose padded(int64_t rows) { return {round_up(rows, 128)}; }
};

// Computes the amax of each row. Rows from *valid_rows on are not read, and their amaxes are 0.
struct RowAmax {
  Matrix values;
  const int32_t* valid_rows;   // optional: one count, on the device
  float* amaxes;               // [R] out
  uint8_t* rowwise = nullptr;  // out, optional, if the values are aligned to 16 bytes
};
TIGON_KERNEL(RowAmax);

// Computes the amax of a prescaled gradient. With `factors`, it computes an upper bound on that amax.
struct PrescaledAmax {
  const float* amaxes;        // [R]
  const float* factors;       // [R] optional: no value exceeds its row's amax times this
  const float* input_amaxes;  // [R]
  int64_t rows;
  float* amax;  // out
};
TIGON_KERNEL(PrescaledAmax);

// Casts a matrix to FP8 with the scales of known amaxes.
struct CastToFp8 {
  Matrix values;  // aligned to 16 bytes
  // [R] optional: the rows to gather, where -1 gives zeros. A gathering cast can write only prescaled
  // columnwise data, in whole tiles.
  const int32_t* index = nullptr;
  int64_t count = values.rows;          // R
  const int32_t* valid_rows = nullptr;  // optional: a multiple of 16; later rows are not written
  const float* amaxes = nullptr;
  int64_t rows_per_amax = 1;  // or a multiple of 16
  // With these two, the columnwise data is prescaled. `input_amaxes` is [R].
  const float* input_amaxes = nullptr;
  const float* prescaled_amax = nullptr;
  // Each of the two outputs is optional.
  uint8_t* rowwise = nullptr;
  uint8_t* columnwise = nullptr;
  PlainTranspose transpose;  // A cast that writes one neither gathers nor records amaxes.
  // The last two fields serve weights, whose scales seldom change. A first pass casts them speculatively with
  // their previous amaxes, and records each fragment's amax. A second pass casts again with the true amaxes,
  // and skips the rows to which `previous_amaxes` gave the same scale.
  float* fragment_amaxes = nullptr;        // [ceil(R / 16), C / kFp8FragmentCols] out, optional
  const float* previous_amaxes = nullptr;  // optional
};
TIGON_KERNEL(CastToFp8);

// Runs RowAmax and CastToFp8, into both layouts, in one pass over the values.
struct CastTranspose {
  Matrix values;              // aligned to 16 bytes, and on a GPU in bf16
  const int32_t* valid_rows;  // optional, as in CastToFp8
  float* amaxes;              // out, as are the next two
  uint8_t* rowwise;
  uint8_t* columnwise;

  TIGON_INLINE RowAmax amax_pass() const { return {values, valid_rows, amaxes}; }
  TIGON_INLINE CastToFp8 cast_pass() const {
    return {.values = values,
            .valid_rows = valid_rows,
            .amaxes = amaxes,
            .rowwise = rowwise,
            .columnwise = columnwise};
  }
};
TIGON_KERNEL(CastTranspose);

// Turns rowwise FP8 data into columnwise data.
struct TransposeFp8 {
  const uint8_t* rowwise;
  const int32_t* index;  // `index` and `valid_rows` are as in CastToFp8.
  const int32_t* valid_rows;
  int64_t count;
  int64_t cols;
  uint8_t* columnwise;
  PlainTranspose transpose;  // as in CastToFp8
};
TIGON_KERNEL(TransposeFp8);

// Turns amaxes into the scales that torch's GEMMs take: one for each row of a, and one repeated for b.
struct GemmScales {
  const float* a_amaxes;  // [M]
  Fp8 a_format;
  const float* b_amax;  // optional: without it, b's scale is 1
  int64_t m;
  int64_t n;
  float* a_scales;  // [M] out
  float* b_scales;  // [N] out
};
TIGON_KERNEL(GemmScales);

// Dequantises FP8 data, for devices that emulate the FP8 GEMMs.
struct CastFromFp8 {
  const uint8_t* data;
  bool is_columnwise = false;
  Fp8 format = Fp8::e4m3;
  const float* amaxes = nullptr;  // Without amaxes, the data is not scaled.
  int64_t rows_per_amax = 1;
  Matrix values;  // out
};
TIGON_KERNEL(CastFromFp8);

}  // namespace tigon
