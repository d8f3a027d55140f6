#pragma once

#include "kernels/fp8/fragment.h"

namespace tigon {

template <class A>
struct RowAmaxBody {
  RowAmax op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t row) const {
    constexpr int kInFlight = Team::size > 1 ? 8 : 1;
    constexpr int64_t kStride = int64_t{Team::size} * A::width;
    const int64_t cols = op.valid_rows == nullptr || row < *op.valid_rows ? op.values.cols : 0;
    float amax = 0.0F;
    for (int64_t col = team.lane() * A::width; col < cols; col += kInFlight * kStride) {
      TIGON_UNROLL
      for (int load_index = 0; load_index < kInFlight; ++load_index) {
        // Past the row's end, the lane loads its first pack again, because a branch would serialise the
        // loads.
        const auto pack =
            A::load(op.values, row, col + load_index * kStride < cols ? col + load_index * kStride : col);
        TIGON_UNROLL
        for (int i = 0; i < A::width; ++i) update_amax(amax, pack[i]);
      }
    }
    amax = team.max(magnitude_for_amax(amax));
    if (team.lane() == 0) op.amaxes[row] = amax;
    if constexpr (A::width == kFp8FragmentCols) {
      if (op.rowwise != nullptr) write_rowwise<kInFlight>(row, team.lane() * A::width, cols, kStride, amax);
    }
  }

  // Casts the row to FP8. This second read of the row hits the cache.
  template <int kInFlight>
  TIGON_INLINE void write_rowwise(int64_t row, int64_t col, int64_t cols, int64_t stride, float amax) const {
    const float inverse_scale = power_of_two(-scale_exponent(amax));
    for (; col < cols; col += kInFlight * stride) {
      Fp8FragmentRow data[kInFlight];
      TIGON_UNROLL
      for (int load_index = 0; load_index < kInFlight; ++load_index)
        data[load_index] = encode_row(
            A::load(op.values, row, col + load_index * stride < cols ? col + load_index * stride : col),
            inverse_scale);
      TIGON_UNROLL
      for (int load_index = 0; load_index < kInFlight; ++load_index) {
        if (col + load_index * stride < cols)
          store_vectorized(op.rowwise + row * cols + col + load_index * stride, data[load_index]);
      }
    }
  }
};

template <class Team>
TIGON_INLINE float find_prescaled_amax(const PrescaledAmax& op, Team team, int part = 0, int parts = 1) {
  const bool has_factors = op.factors != nullptr;
  // Without factors this loads the amaxes again, because a branch would serialise the loads.
  const float* factors = has_factors ? op.factors : op.amaxes;
  float amax = 0.0F;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
  for (int64_t row = part * Team::size + team.lane(); row < op.rows; row += parts * Team::size) {
    const float factor = factors[row];
    const float row_bound = op.amaxes[row] * (has_factors ? factor : 1.0F);
    amax = maximum(amax, magnitude_for_amax(row_bound * scale_of(op.input_amaxes[row])));
  }
  return team.max(amax);
}

// The last tiles are processed first, since they are the most likely to be still in L2.
TIGON_INLINE int64_t tile_in_reverse_order(int64_t order, int64_t rows) {
  return ceil_div(rows, kFp8TileRows) - 1 - order;
}

// A `gathered` cast writes only prescaled columnwise data, in whole tiles. A `cached` cast reads its values
// from a cache or from shared memory, so it need not issue all its loads before the first store. A
// `transposed` cast writes its columnwise data as a plain transpose.
enum class CastMode { plain, gathered, recording_amaxes, cached, transposed };

template <class A, bool kPrescales, CastMode kMode = CastMode::plain>
struct CastFragment {
  static constexpr bool kGathers = kMode == CastMode::gathered;
  static constexpr bool kIsPlainTranspose = kMode == CastMode::transposed;
  static constexpr bool kRecordsAmaxes = kMode == CastMode::recording_amaxes;
  CastToFp8 op;

  TIGON_INLINE int64_t padded_rows() const { return kIsPlainTranspose ? op.transpose.rows : op.count; }

  TIGON_INLINE void operator()(int64_t order, int64_t col) const {
    const int64_t tile = tile_in_reverse_order(order, padded_rows());
    const int64_t first = tile * kFp8TileRows;
    if (op.valid_rows != nullptr && first >= *op.valid_rows) return;
    const int last =
        kGathers ? kFp8TileRows - 1 : static_cast<int>(smaller<int64_t>(kFp8TileRows, op.count - first)) - 1;
    const float* amaxes =
        op.amaxes + (kPrescales || op.rows_per_amax == 1 ? first : first / op.rows_per_amax);
    if (!kPrescales && op.previous_amaxes != nullptr &&
        scale_exponent(op.previous_amaxes[amaxes - op.amaxes]) == scale_exponent(*amaxes))
      return;
    float amax = 0.0F;
    const int prescaled_exponent = kPrescales ? scale_exponent(*op.prescaled_amax, Fp8::e5m2) : 0;

    Fp8FragmentRow rows[kFp8TileRows];
    const auto store_row = [&](int row) {
      if (!kGathers && op.rowwise != nullptr && row <= last)
        store_vectorized(op.rowwise + (first + row) * op.values.cols + col, rows[row]);
    };
    const Fp8Fragment fragment = Fp8Fragment::of([&](int tile_row) {
      const int row = smaller(tile_row, last);
      const int64_t source = kGathers ? op.index[first + row] : first + row;
      const Floats<kFp8FragmentCols> values = A::load(op.values, larger<int64_t>(source, 0), col);
      TIGON_UNROLL
      for (int c = 0; c < (kRecordsAmaxes ? kFp8FragmentCols : 0); ++c) update_amax(amax, values[c]);
      const float row_amax = amaxes[kPrescales || op.rows_per_amax == 1 ? row : 0];
      rows[tile_row] = encode_row(values, power_of_two(-scale_exponent(row_amax)));
      if constexpr (kMode == CastMode::cached) store_row(tile_row);
      Fp8FragmentRow data = rows[tile_row];
      if constexpr (kPrescales) {
        const int exponent = scale_exponent(op.input_amaxes[first + row]) - prescaled_exponent;
        data = encode_row<Fp8::e5m2>(values, power_of_two(larger(-127, smaller(exponent, 127))));
      }
      return zero_unless(source >= 0 && tile_row <= last, data);
    });
    if constexpr (kRecordsAmaxes)
      op.fragment_amaxes[(tile * op.values.cols + col) / kFp8FragmentCols] = magnitude_for_amax(amax);
    // The experts' columnwise data is not read until their wgrad GEMMs, so it is written with streaming
    // stores.
    if constexpr (kIsPlainTranspose) {
      fragment.store_transposed(op.columnwise, tile, col, op.transpose.stride);
    } else if (op.columnwise != nullptr) {
      fragment.store<kGathers || kMode == CastMode::cached>(op.columnwise, tile, col, op.values.cols);
    }
    TIGON_UNROLL
    for (int row = 0; row < (kMode == CastMode::cached ? 0 : kFp8TileRows); ++row) store_row(row);
  }
};

template <CastMode kMode>
struct TransposeFragment {
  static constexpr bool kGathers = kMode == CastMode::gathered;
  static constexpr bool kIsPlainTranspose = kMode == CastMode::transposed;
  TransposeFp8 op;

  TIGON_INLINE int64_t padded_rows() const { return kIsPlainTranspose ? op.transpose.rows : op.count; }

  TIGON_INLINE void operator()(int64_t tile, int64_t col) const {
    if (op.valid_rows != nullptr && tile * kFp8TileRows >= *op.valid_rows) return;
    const auto row_of = [&](int i) {
      const int64_t row = smaller(tile * kFp8TileRows + i, op.count - 1);
      const int64_t source = kGathers ? op.index[row] : row;
      const auto data =
          *reinterpret_cast<const Fp8FragmentRow*>(op.rowwise + larger<int64_t>(source, 0) * op.cols + col);
      return zero_unless(source >= 0 && row == tile * kFp8TileRows + i, data);
    };
    const Fp8Fragment fragment = Fp8Fragment::of(row_of);
    if constexpr (kIsPlainTranspose) {
      fragment.store_transposed(op.columnwise, tile, col, op.transpose.stride);
    } else {
      fragment.store<true>(op.columnwise, tile, col, op.cols);
    }
  }
};

struct GemmScale {
  GemmScales op;

  TIGON_INLINE void operator()(int64_t /*row*/, int64_t i) const {
    if (i < op.m) op.a_scales[i] = scale_of(op.a_amaxes[i], op.a_format);
    if (i < op.n) op.b_scales[i] = op.b_amax != nullptr ? scale_of(*op.b_amax) : 1.0F;
  }
};

struct CastFromFp8Pack {
  CastFromFp8 op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const int64_t cols = op.values.cols;
    const uint8_t* data =
        op.data + (op.is_columnwise ? (row / kFp8TileRows * cols + col) * kFp8TileRows + row % kFp8TileRows
                                    : row * cols + col);
    const float scale = op.amaxes != nullptr ? scale_of(op.amaxes[row / op.rows_per_amax], op.format) : 1.0F;
    Floats<kFp8FragmentCols> values;
    TIGON_UNROLL
    for (int i = 0; i < kFp8FragmentCols; ++i)
      values[i] = scale * decode(data[op.is_columnwise ? i * kFp8TileRows : i], op.format);
    AlignedAccess::store(op.values, row, col, values);
  }
};

// Calls loop(body) with the fragment body that suits the operands.
template <class Loop>
void with_fragment_body(const CastToFp8& op, const Loop& loop) {
  const auto with_access_type = [&]<class A>(A) {
    if (op.fragment_amaxes != nullptr) return loop(CastFragment<A, false, CastMode::recording_amaxes>{op});
    if (op.transpose.rows > 0 && op.columnwise != nullptr) {
      return op.input_amaxes != nullptr ? loop(CastFragment<A, true, CastMode::transposed>{op})
                                        : loop(CastFragment<A, false, CastMode::transposed>{op});
    }
    if (op.input_amaxes == nullptr) return loop(CastFragment<A, false>{op});
    op.index != nullptr ? loop(CastFragment<A, true, CastMode::gathered>{op})
                        : loop(CastFragment<A, true>{op});
  };
  all_bf16({op.values}) ? with_access_type(TunedAccess{}) : with_access_type(AlignedAccess{});
}

template <class Loop>
void with_fragment_body(const TransposeFp8& op, const Loop& loop) {
  if (op.transpose.rows > 0) return loop(TransposeFragment<CastMode::transposed>{op});
  op.index != nullptr ? loop(TransposeFragment<CastMode::gathered>{op})
                      : loop(TransposeFragment<CastMode::plain>{op});
}

template <class Backend>
void run_loops(const GemmScales& op, const Backend& backend) {
  for_each_pack<1>(backend, 1, larger(op.m, op.n), GemmScale{op});
}

template <class Backend>
void run_loops(const CastFromFp8& op, const Backend& backend) {
  for_each_pack<kFp8FragmentCols>(backend, op.values.rows, op.values.cols, CastFromFp8Pack{op});
}

}  // namespace tigon
