#pragma once

#include "kernels/fp8/slab_patch.h"

namespace tigon {

template <class A>
struct RowPeaksRow {
  RowPeaks op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t row) const {
    constexpr int kInFlight = Team::size > 1 ? 8 : 1;
    constexpr int64_t kStride = int64_t{Team::size} * A::width;
    const int64_t cols = op.live == nullptr || row < *op.live ? op.values.cols : 0;
    float peak = 0.0F;
    for (int64_t col = team.lane() * A::width; col < cols; col += kInFlight * kStride) {
      TIGON_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        // Past the end it reads its first pack again, since a branch would keep the loads apart.
        const auto pack = A::load(op.values, row, col + turn * kStride < cols ? col + turn * kStride : col);
        TIGON_UNROLL
        for (int i = 0; i < A::width; ++i) raise_peak(peak, pack[i]);
      }
    }
    peak = team.max(size_for_peak(peak));
    if (team.lane() == 0) op.peaks[row] = peak;
    if constexpr (A::width == kPatchCols) {
      if (op.rows != nullptr) write_codes<kInFlight>(row, team.lane() * A::width, cols, kStride, peak);
    }
  }

  // It reads the row again, from the cache.
  template <int kInFlight>
  TIGON_INLINE void write_codes(int64_t row, int64_t col, int64_t cols, int64_t stride, float peak) const {
    const float inverse = power_of_two(-scale_exponent(peak));
    for (; col < cols; col += kInFlight * stride) {
      PatchRow codes[kInFlight];
      TIGON_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn)
        codes[turn] = encode_row(
            A::load(op.values, row, col + turn * stride < cols ? col + turn * stride : col), inverse);
      TIGON_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        if (col + turn * stride < cols) store_whole(op.rows + row * cols + col + turn * stride, codes[turn]);
      }
    }
  }
};

template <class Team>
TIGON_INLINE float find_folded_peak(const FoldedPeak& op, Team team, int part = 0, int parts = 1) {
  const bool has_factors = op.factors != nullptr;
  const float* factors = has_factors ? op.factors : op.peaks;  // A branch would keep the loads apart.
  float peak = 0.0F;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
  for (int64_t row = part * Team::size + team.lane(); row < op.rows; row += parts * Team::size) {
    const float factor = factors[row];
    const float size = op.peaks[row] * (has_factors ? factor : 1.0F);
    peak = maximum(peak, size_for_peak(size * scale_of(op.input_peaks[row])));
  }
  return team.max(peak);
}

// The last rows go first, since they are the likeliest to be still in L2.
TIGON_INLINE int64_t slab_in_turn(int64_t turn, int64_t rows) { return ceil_div(rows, kSlabRows) - 1 - turn; }

// Picked rows make only folded slabs, and whole ones. Values that are `near`, in a cache or in shared
// memory, need not all be loaded before the first store.
enum class Patch { plain, picked, finding_peaks, near };

template <class A, bool kFolds, Patch kKind = Patch::plain>
struct ToFp8Patch {
  static constexpr bool kPicks = kKind == Patch::picked;
  static constexpr bool kFindsPeaks = kKind == Patch::finding_peaks;
  ToFp8 op;

  TIGON_INLINE void operator()(int64_t turn, int64_t col) const {
    const int64_t slab = slab_in_turn(turn, op.count);
    const int64_t first = slab * kSlabRows;
    if (op.live != nullptr && first >= *op.live) return;
    const int last =
        kPicks ? kSlabRows - 1 : static_cast<int>(smaller<int64_t>(kSlabRows, op.count - first)) - 1;
    const float* peaks = op.peaks + (kFolds || op.rows_per_peak == 1 ? first : first / op.rows_per_peak);
    if (!kFolds && op.guessed != nullptr &&
        scale_exponent(op.guessed[peaks - op.peaks]) == scale_exponent(*peaks))
      return;
    float peak = 0.0F;
    const int folded_exponent = kFolds ? scale_exponent(*op.folded_peak, Fp8::e5m2) : 0;

    PatchRow rows[kSlabRows];
    const auto store_row = [&](int row) {
      if (!kPicks && op.rows != nullptr && row <= last)
        store_whole(op.rows + (first + row) * op.values.cols + col, rows[row]);
    };
    const SlabPatch patch = SlabPatch::of([&](int place) {
      const int row = smaller(place, last);
      const int64_t source = kPicks ? op.index[first + row] : first + row;
      const Floats<kPatchCols> values = A::load(op.values, larger<int64_t>(source, 0), col);
      TIGON_UNROLL
      for (int c = 0; c < (kFindsPeaks ? kPatchCols : 0); ++c) raise_peak(peak, values[c]);
      const float row_peak = peaks[kFolds || op.rows_per_peak == 1 ? row : 0];
      rows[place] = encode_row(values, power_of_two(-scale_exponent(row_peak)));
      if constexpr (kKind == Patch::near) store_row(place);
      PatchRow codes = rows[place];
      if constexpr (kFolds) {
        const int exponent = scale_exponent(op.input_peaks[first + row]) - folded_exponent;
        codes = encode_row<Fp8::e5m2>(values, power_of_two(larger(-127, smaller(exponent, 127))));
      }
      return kept_if(source >= 0 && place <= last, codes);
    });
    if constexpr (kFindsPeaks)
      op.patch_peaks[(slab * op.values.cols + col) / kPatchCols] = size_for_peak(peak);
    // The experts' slabs wait for their banks' gradients.
    if (op.slabs != nullptr) patch.store<kPicks || kKind == Patch::near>(op.slabs, slab, col, op.values.cols);
    TIGON_UNROLL
    for (int row = 0; row < (kKind == Patch::near ? 0 : kSlabRows); ++row) store_row(row);
  }
};

template <bool kPicks>
struct RowsToSlabsPatch {
  RowsToSlabs op;

  TIGON_INLINE void operator()(int64_t slab, int64_t col) const {
    if (op.live != nullptr && slab * kSlabRows >= *op.live) return;
    const auto row_of = [&](int i) {
      const int64_t row = smaller(slab * kSlabRows + i, op.count - 1);
      const int64_t source = kPicks ? op.index[row] : row;
      const auto codes =
          *reinterpret_cast<const PatchRow*>(op.rows + larger<int64_t>(source, 0) * op.cols + col);
      return kept_if(source >= 0 && row == slab * kSlabRows + i, codes);
    };
    SlabPatch::of(row_of).template store<true>(op.slabs, slab, col, op.cols);
  }
};

struct FromFp8Pack {
  FromFp8 op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const int64_t cols = op.values.cols;
    const uint8_t* codes =
        op.codes +
        (op.in_slabs ? (row / kSlabRows * cols + col) * kSlabRows + row % kSlabRows : row * cols + col);
    const float scale = op.peaks != nullptr ? scale_of(op.peaks[row / op.rows_per_peak], op.format) : 1.0F;
    Floats<kPatchCols> values;
    TIGON_UNROLL
    for (int i = 0; i < kPatchCols; ++i)
      values[i] = scale * decode(codes[op.in_slabs ? i * kSlabRows : i], op.format);
    AlignedAccess::store(op.values, row, col, values);
  }
};

// Calls loop(body) with the body that suits the operands.
template <class Loop>
void with_patch(const ToFp8& op, const Loop& loop) {
  const auto with = [&]<class A>(A) {
    if (op.patch_peaks != nullptr) return loop(ToFp8Patch<A, false, Patch::finding_peaks>{op});
    if (op.input_peaks == nullptr) return loop(ToFp8Patch<A, false>{op});
    op.index != nullptr ? loop(ToFp8Patch<A, true, Patch::picked>{op}) : loop(ToFp8Patch<A, true>{op});
  };
  all_bf16({op.values}) ? with(TunedAccess{}) : with(AlignedAccess{});
}

template <class Loop>
void with_patch(const RowsToSlabs& op, const Loop& loop) {
  op.index != nullptr ? loop(RowsToSlabsPatch<true>{op}) : loop(RowsToSlabsPatch<false>{op});
}

template <class Backend>
void run_loops(const FromFp8& op, const Backend& backend) {
  for_each_pack<kPatchCols>(backend, op.values.rows, op.values.cols, FromFp8Pack{op});
}

}  // namespace tigon
