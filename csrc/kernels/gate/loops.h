#pragma once

#include "core/access.h"
#include "kernels/gate/gate.h"

namespace tigon {

TIGON_INLINE int64_t gate_column(int64_t col, int64_t head_dim) {
  return col + (col / head_dim + 1) * head_dim;
}

template <class A>
struct GateForwardPack {
  GateForward op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    auto y = A::load(op.x, row, col);
    const auto gate = A::load(op.gate, row, gate_column(col, op.head_dim));
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) y[i] *= sigmoid(gate[i]);
    A::store(op.y, row, col, y);
  }
};

template <class A>
struct GateBackwardPack {
  GateBackward op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const int64_t gate_col = gate_column(col, op.head_dim);
    const auto x = A::load(op.x, row, col);
    auto gate = A::load(op.gate, row, gate_col);
    auto grad = A::load(op.grad_y, row, col);
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) {
      const float sigmoid_gate = sigmoid(gate[i]);
      grad[i] *= sigmoid_gate;
      gate[i] = grad[i] * x[i] * (1.0F - sigmoid_gate);
    }
    A::store(op.grad_x, row, col, grad);
    A::store(op.grad_gate, row, gate_col, gate);
  }
};

// The head dimension is a multiple of 8, so no pack crosses a head.
template <class Backend>
void run_loops(const GateForward& op, const Backend& backend) {
  with_access({op.x, op.gate, op.y}, [&]<class A>(A) {
    for_each_pack<A::width>(backend, op.x.rows, op.x.cols, GateForwardPack<A>{op});
  });
}

template <class Backend>
void run_loops(const GateBackward& op, const Backend& backend) {
  with_access({op.x, op.gate, op.grad_y, op.grad_x, op.grad_gate}, [&]<class A>(A) {
    for_each_pack<A::width>(backend, op.x.rows, op.x.cols, GateBackwardPack<A>{op});
  });
}

}  // namespace tigon
