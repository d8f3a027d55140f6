#pragma once

#include "kernels/activation/curve.h"
#include "kernels/fp8/loops.h"
#include "kernels/fp8_swiglu/fp8_swiglu.h"

namespace tigon {

// Computes one FP8 tile in two phases. `compute_row` writes each row to `values` through `TileAccess`, and
// `cast_fragment` then casts each fragment from there.
template <class A, class TileAccess, bool kBackward>
struct SwigluTile {
  const SwigluToFp8& op;
  int64_t first_row;
  Matrix values;  // [16, cols]
  float* amaxes;  // [2, 16]: the rows' own amaxes, then those of the input that prescales them

  TIGON_INLINE bool is_valid() const {
    return op.result.valid_rows == nullptr || first_row < *op.result.valid_rows;
  }

  TIGON_INLINE void skip_row(int tile_row) const {
    op.amaxes[first_row + tile_row] = op.row_stats[first_row + tile_row] = 0.0F;
  }

  template <class Team>
  TIGON_INLINE void compute_row(Team team, int tile_row) const {
    constexpr int kInFlight = Team::size > 1 ? 3 : 1;
    constexpr int kStride = Team::size * A::width;
    const int inner = static_cast<int>(op.x.cols / 2);
    const int64_t row = first_row + tile_row;
    const float scale = op.scales[row];
    const float input_amax = op.result.input_amaxes != nullptr ? op.result.input_amaxes[row] : 0.0F;
    RowStats<typename Team::Sum> stats;
    for (int col = team.lane() * A::width; col < inner; col += kInFlight * kStride) {
      Inputs inputs[kInFlight];
      TIGON_UNROLL
      for (int load_index = 0; load_index < kInFlight; ++load_index) {
        // Past the row's end, the lane loads its first packs again, because a branch would serialise the
        // loads.
        const int load_col = col + load_index * kStride < inner ? col + load_index * kStride : col;
        inputs[load_index].gate = A::load(op.x, row, load_col);
        inputs[load_index].up = A::load(op.x, row, inner + load_col);
        if constexpr (kBackward) inputs[load_index].grad_y = A::load(op.grad_y, row, load_col);
      }
      TIGON_UNROLL
      for (int load_index = 0; load_index < kInFlight; ++load_index) {
        if (col + load_index * kStride < inner)
          compute_pack(inputs[load_index], scale, tile_row, col + load_index * kStride, stats);
      }
    }
    const float amax = A::rounded(op.x, team.max(magnitude_for_amax(stats.amax)));
    const float stat = kBackward ? team.sum(stats.grad_scale)
                                 : std::fabs(scale) * team.max(magnitude_for_amax(stats.max_derivative));
    if (team.lane() != 0) return;
    op.amaxes[row] = amaxes[tile_row] = amax;
    amaxes[kFp8TileRows + tile_row] = input_amax;
    op.row_stats[row] = stat;
  }

  template <bool kPrescales>
  TIGON_INLINE void cast_fragment(int col) const {
    const CastToFp8& result = op.result;
    const int64_t start = first_row * values.cols;
    const CastToFp8 tile_cast{.values = values,
                              .count = kFp8TileRows,
                              .amaxes = amaxes,
                              .input_amaxes = amaxes + kFp8TileRows,
                              .prescaled_amax = result.prescaled_amax,
                              .rowwise = result.rowwise != nullptr ? result.rowwise + start : nullptr,
                              .columnwise = result.columnwise != nullptr && kPrescales == kBackward
                                                ? result.columnwise + start
                                                : nullptr};
    CastFragment<TileAccess, kPrescales, CastMode::cached>{tile_cast}(0, col);
  }

 private:
  struct Inputs {
    Floats<A::width> gate;
    Floats<A::width> up;
    Floats<A::width> grad_y;
  };

  template <class Sum>
  struct RowStats {
    float amax = 0.0F;
    float max_derivative = 0.0F;
    Sum grad_scale = 0;
  };

  template <class Sum>
  TIGON_INLINE void compute_pack(const Inputs& in, float scale, int tile_row, int col,
                                 RowStats<Sum>& stats) const {
    Floats<A::width> y;
    Floats<A::width> grad_gate;
    Floats<A::width> grad_up;
    float grad_scale = 0.0F;
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) {
      const ValueAndDerivative f = evaluate_activation<Activation::swiglu>(in.gate[i]);
      y[i] = scale * f.value * in.up[i];
      if constexpr (kBackward) {
        grad_scale += in.grad_y[i] * f.value * in.up[i];
        const GatedGradients gradients = gated_gradients(scale * in.grad_y[i], f, in.up[i]);
        grad_gate[i] = gradients.x;
        grad_up[i] = gradients.up;
        update_amax(stats.amax, grad_gate[i]);
        update_amax(stats.amax, grad_up[i]);
      } else {
        update_amax(stats.amax, y[i]);
        update_amax(stats.max_derivative, f.derivative * in.up[i]);
        update_amax(stats.max_derivative, f.value);
      }
    }
    if constexpr (kBackward) {
      stats.grad_scale += grad_scale;
      TileAccess::store(values, tile_row, col, grad_gate);
      TileAccess::store(values, tile_row, op.x.cols / 2 + col, grad_up);
      if (op.y.present()) A::store(op.y, first_row + tile_row, col, y);
    } else {
      TileAccess::store(values, tile_row, col, y);
    }
  }
};

// Calls body(is_backward, prescales), and passes each flag as a std::bool_constant.
template <class Body>
void with_direction(const SwigluToFp8& op, const Body& body) {
  if (!op.grad_y.present()) return body(std::false_type{}, std::false_type{});
  op.result.columnwise != nullptr ? body(std::true_type{}, std::true_type{})
                                  : body(std::true_type{}, std::false_type{});
}

}  // namespace tigon
