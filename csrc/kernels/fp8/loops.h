#pragma once

#include "core/access.h"
#include "kernels/fp8/fp8.h"

namespace tigon {

// One thread's columns of a slab, with four rows in a word.
struct SlabPatch {
  using Column = Pack<uint32_t, kSlabRows / 4>;
  Column columns[kPatchCols];

  // On the GPU, the thread with the neighbouring patch must call it too.
  TIGON_INLINE void store(uint8_t* slabs, int64_t slab, int64_t col, int64_t cols) const {
    Column* first = reinterpret_cast<Column*>(slabs) + slab * cols + col;
#ifdef __CUDA_ARCH__
    // The two swap every other column, so that each store fills whole sectors of 32 bytes.
    const bool is_odd = threadIdx.x % 2 != 0;
    const unsigned lanes = 3U << (threadIdx.x & 30U);
    first -= is_odd ? kPatchCols - 1 : 0;
#pragma unroll
    for (int pair = 0; pair < kPatchCols; pair += 2) {
      Column left = columns[pair];
      Column right = columns[pair + 1];
#pragma unroll
      for (int word = 0; word < kSlabRows / 4; ++word) {
        const uint32_t got = __shfl_xor_sync(lanes, is_odd ? left.values[word] : right.values[word], 1);
        left.values[word] = is_odd ? got : left.values[word];
        right.values[word] = is_odd ? right.values[word] : got;
      }
      store_whole(first + pair, left);
      store_whole(first + pair + kPatchCols, right);
    }
#else
    for (int i = 0; i < kPatchCols; ++i) first[i] = columns[i];
#endif
  }
};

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
        for (int i = 0; i < A::width; ++i) peak = maximum(peak, size_for_peak(pack[i]));
      }
    }
    peak = team.max(peak);
    if (team.lane() == 0) op.peaks[row] = peak;
  }
};

template <class Team>
TIGON_INLINE void find_folded_peak(const FoldedPeak& op, Team team) {
  float peak = 0.0F;
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
  for (int64_t row = team.lane(); row < op.rows; row += Team::size)
    peak = maximum(peak, size_for_peak(op.peaks[row] * scale_of(op.input_peaks[row])));
  peak = team.max(peak);
  if (team.lane() == 0) *op.peak = peak;
}

// Picked rows make only slabs, and whole ones.
enum class Patch { plain, picked, finding_peaks };

template <class A, bool kFolds, Patch kKind = Patch::plain>
struct ToFp8Patch {
  static constexpr bool kPicks = kKind == Patch::picked;
  static constexpr bool kFindsPeaks = kKind == Patch::finding_peaks;
  ToFp8 op;

  TIGON_INLINE void operator()(int64_t turn, int64_t col) const {
    // The last rows are the likeliest to be still in L2.
    const int64_t slab = ceil_div(op.count, kSlabRows) - 1 - turn;
    const int64_t first = slab * kSlabRows;
    if (op.live != nullptr && first >= *op.live) return;
    const int last =
        kPicks ? kSlabRows - 1 : static_cast<int>(smaller<int64_t>(kSlabRows, op.count - first)) - 1;
    const float* peaks = op.peaks + (op.rows_per_peak == 1 ? first : first / op.rows_per_peak);
    if (op.guessed != nullptr && scale_exponent(op.guessed[peaks - op.peaks]) == scale_exponent(*peaks))
      return;
    float peak = 0.0F;
    const int folded_exponent = kFolds ? scale_exponent(*op.folded_peak, Fp8::e5m2) : 0;

    Pack<uint32_t, kPatchCols / 4> rows[kSlabRows];
    SlabPatch patch;
    TIGON_UNROLL
    for (int quad = 0; quad < kSlabRows; quad += 4) {
      Floats<kPatchCols> values[4];
      TIGON_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = smaller(quad + i, last);
        const int64_t source = kPicks ? op.index[first + row] : first + row;
        const bool is_zero = source < 0 || quad + i > last;
        const Floats<kPatchCols> given = A::load(op.values, larger<int64_t>(source, 0), col);
        const float inverse = power_of_two(-scale_exponent(peaks[kPicks || op.rows_per_peak == 1 ? row : 0]));
        const int exponent = kFolds ? scale_exponent(op.input_peaks[first + row]) - folded_exponent : 0;
        const float folding = power_of_two(larger(-127, smaller(exponent, 127)));
        Floats<kPatchCols> scaled;
        TIGON_UNROLL
        for (int c = 0; c < kPatchCols; ++c) {
          const float value = is_zero ? 0.0F : given[c];
          if constexpr (kFindsPeaks) peak = maximum(peak, size_for_peak(value));
          scaled[c] = value * inverse;
          values[i][c] = kFolds ? value * folding : scaled[c];
        }
        TIGON_UNROLL
        for (int c = 0; c < kPatchCols; c += 4)
          rows[quad + i].values[c / 4] =
              encode<Fp8::e4m3>(scaled[c], scaled[c + 1], scaled[c + 2], scaled[c + 3]);
      }
      TIGON_UNROLL
      for (int c = 0; c < kPatchCols; ++c) {
        patch.columns[c].values[quad / 4] =
            encode<(kFolds ? Fp8::e5m2 : Fp8::e4m3)>(values[0][c], values[1][c], values[2][c], values[3][c]);
      }
    }
    if constexpr (kFindsPeaks) op.patch_peaks[(slab * op.values.cols + col) / kPatchCols] = peak;
    if (op.slabs != nullptr) patch.store(op.slabs, slab, col, op.values.cols);
    TIGON_UNROLL
    for (int row = 0; row < kSlabRows; ++row) {
      if (!kPicks && op.rows != nullptr && row <= last)
        store_whole(op.rows + (first + row) * op.values.cols + col, rows[row]);
    }
  }
};

struct RowsToSlabsPatch {
  RowsToSlabs op;

  TIGON_INLINE void operator()(int64_t slab, int64_t col) const {
    using Words = Pack<uint32_t, kPatchCols / 4>;
    SlabPatch patch{};
    TIGON_UNROLL
    for (int i = 0; i < kSlabRows; ++i) {
      const int64_t row = slab * kSlabRows + i;
      const Words words =
          *reinterpret_cast<const Words*>(op.rows + smaller(row, op.count - 1) * op.cols + col);
      TIGON_UNROLL
      for (int c = 0; c < kPatchCols; ++c) {
        const uint32_t word = row < op.count ? words.values[c / 4] : 0;
        patch.columns[c].values[i / 4] |= (word >> (c % 4 * 8) & 0xffU) << (i % 4 * 8);
      }
    }
    patch.store(op.slabs, slab, col, op.cols);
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

template <class Backend>
void run_loops(const RowPeaks& op, const Backend& backend) {
  with_access({op.values},
              [&]<class A>(A) { for_each_row(backend, op.values.rows, op.values.cols, RowPeaksRow<A>{op}); });
}

// Calls loop(body) with the body that suits the operands.
template <class Loop>
void with_patch(const ToFp8& op, const Loop& loop) {
  const auto with = [&]<class A>(A) {
    if (op.patch_peaks != nullptr) return loop(ToFp8Patch<A, false, Patch::finding_peaks>{op});
    const bool folds = op.input_peaks != nullptr;
    if (op.index == nullptr) return folds ? loop(ToFp8Patch<A, true>{op}) : loop(ToFp8Patch<A, false>{op});
    folds ? loop(ToFp8Patch<A, true, Patch::picked>{op}) : loop(ToFp8Patch<A, false, Patch::picked>{op});
  };
  all_bf16({op.values}) ? with(TunedAccess{}) : with(AlignedAccess{});
}

template <class Backend>
void run_loops(const FromFp8& op, const Backend& backend) {
  for_each_pack<kPatchCols>(backend, op.values.rows, op.values.cols, FromFp8Pack{op});
}

}  // namespace tigon
