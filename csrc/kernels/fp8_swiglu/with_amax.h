#pragma once

#include "core/fp8.h"
#include "kernels/activation/loops.h"
#include "kernels/fp8_swiglu/fp8_swiglu.h"

namespace tigon {

template <bool kBackward>
struct SwigluWithAmaxRow {
  using A = TunedAccess;
  SwigluWithAmax op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t row) const {
    const int64_t inner = op.x.cols / 2;
    float amax = 0.0F;
    const auto store = [&](int64_t col, const Floats<A::width>& values) {
      TIGON_UNROLL
      for (int i = 0; i < A::width; ++i) update_amax(amax, values[i]);
      A::store(op.out, row, col, values);
    };
    for (int64_t col = team.lane() * A::width; col < inner; col += Team::size * A::width) {
      const auto gate = A::load(op.x, row, col);
      const auto up = A::load(op.x, row, inner + col);
      if constexpr (kBackward) {
        const auto result =
            activation_gradients<Activation::swiglu>(gate, up, A::load(op.grad_y, row, col), 1);
        store(col, result.grad_x);
        store(inner + col, result.grad_up);
        if (op.y.present()) A::store(op.y, row, col, result.y);
      } else {
        store(col, activate<Activation::swiglu>(gate, up, 1));
      }
    }
    amax = A::rounded(op.out, team.max(magnitude_for_amax(amax)));
    if (team.lane() == 0) op.amaxes[row] = amax;
  }
};

template <class Backend>
void run_loops(const SwigluWithAmax& op, const Backend& backend) {
  if (op.grad_y.present()) return for_each_row(backend, op.x.rows, op.x.cols, SwigluWithAmaxRow<true>{op});
  for_each_row(backend, op.x.rows, op.x.cols, SwigluWithAmaxRow<false>{op});
}

}  // namespace tigon
