// Operands of FP8 products. Tensor cores need FP8 with the summed dimension last, so there are two layouts:
//   rows   [R, C]                  for a sum over columns
//   slabs  [ceil(R / 16), C, 16]   for a sum over rows. Those that fill up the last slab are zeros.
// C is a multiple of 16, and codes start on 16 bytes.
//
// Codes are E4M3, and scaled by their row's or their matrix's peak (core/fp8.h). A weight's gradient sums
// over rows, whose scales cannot be taken out of that sum. So the slabs of the output's gradient are
// "folded": each row is multiplied by the scale of the input's row, and the whole is held in E5M2 under one
// scale.
#pragma once

#include "core/backend.h"
#include "core/fp8.h"
#include "core/matrix.h"

namespace tigon {

constexpr int kSlabRows = 16;
constexpr int kPatchCols = 8;  // of a slab, for one thread
constexpr int64_t kPatchElements = int64_t{kSlabRows} * kPatchCols;

// Rows from *live on are not read, and their peaks are 0.
struct RowPeaks {
  Matrix values;
  const int32_t* live;      // optional
  float* peaks;             // [R] out
  uint8_t* rows = nullptr;  // out, optional, if the values start on 16 bytes
};
TIGON_KERNEL(RowPeaks);

// The peak of folded slabs, or with factors, a bound on it.
struct FoldedPeak {
  const float* peaks;        // [R]
  const float* factors;      // [R] optional: no value exceeds its row's peak times this
  const float* input_peaks;  // [R]
  int64_t rows;
  float* peak;  // out
};
TIGON_KERNEL(FoldedPeak);

struct ToFp8 {
  Matrix values;  // on 16 bytes
  const int32_t* index =
      nullptr;  // [R] optional: the rows to take, for whole folded slabs alone. -1 gives zeros.
  int64_t count = values.rows;    // R
  const int32_t* live = nullptr;  // optional: a multiple of 16, from which on rows are not written
  const float* peaks = nullptr;
  int64_t rows_per_peak = 1;           // or a multiple of 16
  const float* input_peaks = nullptr;  // [R] to fold the slabs, with the next
  const float* folded_peak = nullptr;
  uint8_t* rows = nullptr;  // out, each optional
  uint8_t* slabs = nullptr;
  // For weights, whose scales seldom change: a pass under guessed peaks, then one that mends wrong guesses.
  float* patch_peaks = nullptr;    // [ceil(R / 16), C / kPatchCols] out, optional
  const float* guessed = nullptr;  // optional: rows whose scale these peaks gave too are not written
};
TIGON_KERNEL(ToFp8);

// RowPeaks and ToFp8 in one pass over the values.
struct ToBothLayouts {
  Matrix values;        // on 16 bytes
  const int32_t* live;  // optional, as in both
  float* peaks;         // out, as are the next two
  uint8_t* rows;
  uint8_t* slabs;

  TIGON_INLINE RowPeaks first() const { return {values, live, peaks}; }
  TIGON_INLINE ToFp8 second() const {
    return {.values = values, .live = live, .peaks = peaks, .rows = rows, .slabs = slabs};
  }
};
TIGON_KERNEL(ToBothLayouts);

struct RowsToSlabs {
  const uint8_t* rows;
  const int32_t* index;  // This and the next are as in ToFp8.
  const int32_t* live;
  int64_t count;
  int64_t cols;
  uint8_t* slabs;
};
TIGON_KERNEL(RowsToSlabs);

// For devices that emulate the products.
struct FromFp8 {
  const uint8_t* codes;
  bool in_slabs = false;
  Fp8 format = Fp8::e4m3;
  const float* peaks = nullptr;  // Without them, the codes are not scaled.
  int64_t rows_per_peak = 1;
  Matrix values;  // out
};
TIGON_KERNEL(FromFp8);

}  // namespace tigon
