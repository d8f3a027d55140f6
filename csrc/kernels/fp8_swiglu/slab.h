#pragma once

#include "kernels/activation/curve.h"
#include "kernels/fp8/loops.h"
#include "kernels/fp8_swiglu/fp8_swiglu.h"

namespace tigon {

// One slab: first each of its rows into `values`, through the access `Held`, and then each patch from there.
template <class A, class Held, bool kBackward>
struct SwigluSlab {
  const SwigluToFp8& op;
  int64_t first;  // row
  Matrix values;  // [16, cols]
  float* peaks;   // [2, 16]: the rows' own, and those of the input that they are folded with

  TIGON_INLINE bool is_live() const { return op.result.live == nullptr || first < *op.result.live; }

  TIGON_INLINE void skip_row(int place) const {
    op.peaks[first + place] = op.row_figures[first + place] = 0.0F;
  }

  template <class Team>
  TIGON_INLINE void compute_row(Team team, int place) const {
    constexpr int kInFlight = Team::size > 1 ? 3 : 1;
    constexpr int kStride = Team::size * A::width;
    const int inner = static_cast<int>(op.x.cols / 2);
    const int64_t row = first + place;
    const float scale = op.scales[row];
    const float input_peak = op.result.input_peaks != nullptr ? op.result.input_peaks[row] : 0.0F;
    Figures<typename Team::Sum> figures;
    for (int col = team.lane() * A::width; col < inner; col += kInFlight * kStride) {
      Inputs inputs[kInFlight];
      TIGON_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        // Past the end it reads its first packs again, since a branch would keep the loads apart.
        const int from = col + turn * kStride < inner ? col + turn * kStride : col;
        inputs[turn].gate = A::load(op.x, row, from);
        inputs[turn].up = A::load(op.x, row, inner + from);
        if constexpr (kBackward) inputs[turn].grad_y = A::load(op.grad_y, row, from);
      }
      TIGON_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        if (col + turn * kStride < inner)
          compute_pack(inputs[turn], scale, place, col + turn * kStride, figures);
      }
    }
    const float peak = A::rounded(op.x, team.max(size_for_peak(figures.peak)));
    const float figure =
        kBackward ? team.sum(figures.share) : std::fabs(scale) * team.max(size_for_peak(figures.steepness));
    if (team.lane() != 0) return;
    op.peaks[row] = peaks[place] = peak;
    peaks[kSlabRows + place] = input_peak;
    op.row_figures[row] = figure;
  }

  template <bool kFolds>
  TIGON_INLINE void encode_patch(int col) const {
    const ToFp8& whole = op.result;
    const int64_t start = first * values.cols;
    const ToFp8 own{.values = values,
                    .count = kSlabRows,
                    .peaks = peaks,
                    .input_peaks = peaks + kSlabRows,
                    .folded_peak = whole.folded_peak,
                    .rows = whole.rows != nullptr ? whole.rows + start : nullptr,
                    .slabs = whole.slabs != nullptr && kFolds == kBackward ? whole.slabs + start : nullptr};
    ToFp8Patch<Held, kFolds, Patch::near>{own}(0, col);
  }

 private:
  struct Inputs {
    Floats<A::width> gate;
    Floats<A::width> up;
    Floats<A::width> grad_y;
  };

  template <class Sum>
  struct Figures {
    float peak = 0.0F;
    float steepness = 0.0F;
    Sum share = 0;
  };

  template <class Sum>
  TIGON_INLINE void compute_pack(const Inputs& in, float scale, int place, int col,
                                 Figures<Sum>& figures) const {
    Floats<A::width> y;
    Floats<A::width> grad_gate;
    Floats<A::width> grad_up;
    float share = 0.0F;
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) {
      const Curve f = curve<Activation::swiglu>(in.gate[i]);
      y[i] = scale * f.value * in.up[i];
      if constexpr (kBackward) {
        share += in.grad_y[i] * f.value * in.up[i];
        const GatedGradients gradients = gated_gradients(scale * in.grad_y[i], f, in.up[i]);
        grad_gate[i] = gradients.x;
        grad_up[i] = gradients.up;
        raise_peak(figures.peak, grad_gate[i]);
        raise_peak(figures.peak, grad_up[i]);
      } else {
        raise_peak(figures.peak, y[i]);
        raise_peak(figures.steepness, f.slope * in.up[i]);
        raise_peak(figures.steepness, f.value);
      }
    }
    if constexpr (kBackward) {
      figures.share += share;
      Held::store(values, place, col, grad_gate);
      Held::store(values, place, op.x.cols / 2 + col, grad_up);
      if (op.y.present()) A::store(op.y, first + place, col, y);
    } else {
      Held::store(values, place, col, y);
    }
  }
};

// Calls body(is backward, folds), with each as a type.
template <class Body>
void with_direction(const SwigluToFp8& op, const Body& body) {
  if (!op.grad_y.present()) return body(std::false_type{}, std::false_type{});
  op.result.slabs != nullptr ? body(std::true_type{}, std::true_type{})
                             : body(std::true_type{}, std::false_type{});
}

}  // namespace tigon
