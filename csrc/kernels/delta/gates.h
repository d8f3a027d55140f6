// The gates that precede the recurrence, and the gated RMSNorm that follows it.
#pragma once

#include "kernels/activation/curve.h"
#include "kernels/delta/head_fragment.h"

namespace tigon::delta {

// This uses the accurate math functions, not the fast intrinsics, because an error in a decay compounds at
// every token.
TIGON_INLINE float softplus(float x) { return larger(x, 0.0F) + log1pf(expf(-fabsf(x))); }

struct GateElement {
  DeltaGates op;

  TIGON_INLINE void operator()(int64_t row, int64_t head) const {
    const int64_t a_col = op.a_log.cols + head;
    const float dt = softplus(element(op.logits, row, a_col) + element(op.dt_bias, 0, head));
    *op.gates.at<float>(row, head) = sigmoid(element(op.logits, row, head));
    *op.gates.at<float>(row, a_col) = -expf(element(op.a_log, 0, head)) * dt;
  }
};

struct GateChunkBackward {
  DeltaGatesBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    const int64_t chunk_index = item / op.a_log.cols;
    const int64_t head = item % op.a_log.cols;
    const int64_t a_col = op.a_log.cols + head;
    const Chunk chunk = op.chunks.table[chunk_index];
    const float rate = expf(element(op.a_log, 0, head));
    typename Team::Sum a_log_partial = 0;
    typename Team::Sum dt_bias_partial = 0;
    for (int row = chunk.first_row + team.lane(); row < chunk.first_row + chunk.rows(); row += Team::size) {
      const float grad_b = *op.grad_gates.at<float>(row, head) * sigmoid(-element(op.logits, row, head));
      const float a = element(op.logits, row, a_col) + element(op.dt_bias, 0, head);
      const float grad_dt = -rate * *op.grad_gates.at<float>(row, a_col);
      const float grad_a = grad_dt * sigmoid(a);
      set_element(op.grad_logits, row, head, grad_b);
      set_element(op.grad_logits, row, a_col, grad_a);
      a_log_partial += grad_dt * softplus(a);
      dt_bias_partial += grad_a;
    }
    const float grad_a_log = team.sum(a_log_partial);
    const float grad_dt_bias = team.sum(dt_bias_partial);
    if (team.lane() != 0) return;
    *op.partials.at<float>(chunk_index, head) = grad_a_log;
    *op.partials.at<float>(chunk_index, a_col) = grad_dt_bias;
  }
};

template <class Fragment, class Values>
TIGON_INLINE float inverse_rms(const Fragment& fragment, const Values& o, const GatedNorm& op) {
  const float squares = fragment.sum([&](int slot, int) { return o[slot] * o[slot]; });
  return inverse_sqrt(quotient(squares, static_cast<float>(op.shape.head_v_dim)) + op.eps);
}

template <class Config>
struct GatedNormChunk {
  GatedNorm op;

  template <class Team>
  TIGON_INLINE void operator()(Team /*team*/, int64_t item) const {
    using Values = typename HeadFragment<Config, Team>::Values;
    const HeadFragment<Config, Team> fragment(op.shape.head_v_dim);
    const Chunk chunk = op.chunks.table[item / op.shape.value_heads];
    const int col = static_cast<int>(item % op.shape.value_heads) * op.shape.head_v_dim;
    const int end = chunk.first_row + chunk.rows();
    Values weight{};
    fragment.for_each([&](int slot, int index) { weight[slot] = element(op.weight, 0, index); });
    for (int first = chunk.first_row; first < end; first += Config::kBatch) {
      Values o[Config::kBatch]{};
      Values z[Config::kBatch]{};
      fragment.load_batch(o, op.o, first, end, col);
      fragment.load_batch(z, op.z, first, end, col);
      TIGON_UNROLL
      for (int i = 0; i < Config::kBatch; ++i) {
        const float rstd = inverse_rms(fragment, o[i], op);
        fragment.for_each([&](int slot, int) {
          o[i][slot] *= rstd * weight[slot] * evaluate_activation<Activation::swiglu>(z[i][slot]).value;
        });
      }
      fragment.store_batch(o, op.y, first, end, col);
    }
  }
};

template <class Config>
struct GatedNormChunkBackward {
  GatedNormBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team /*team*/, int64_t item) const {
    using Values = typename HeadFragment<Config, Team>::Values;
    const GatedNorm& norm = op.forward;
    const HeadFragment<Config, Team> fragment(norm.shape.head_v_dim);
    const Chunk chunk = norm.chunks.table[item / norm.shape.value_heads];
    const int col = static_cast<int>(item % norm.shape.value_heads) * norm.shape.head_v_dim;
    const int end = chunk.first_row + chunk.rows();
    Values weight{};
    Values grad_weight{};
    fragment.for_each([&](int slot, int index) { weight[slot] = element(norm.weight, 0, index); });
    for (int first = chunk.first_row; first < end; first += Config::kBatch) {
      Values o[Config::kBatch]{};
      Values z[Config::kBatch]{};  // z is later overwritten with its gradient.
      Values grad[Config::kBatch]{};
      fragment.load_batch(o, norm.o, first, end, col);
      fragment.load_batch(z, norm.z, first, end, col);
      fragment.load_batch(grad, op.grad_y, first, end, col);
      TIGON_UNROLL
      for (int i = 0; i < Config::kBatch; ++i) {
        const bool valid = first + i < end;
        const float rstd = inverse_rms(fragment, o[i], norm);
        fragment.for_each([&](int slot, int) {
          const ValueAndDerivative gate = evaluate_activation<Activation::swiglu>(z[i][slot]);
          o[i][slot] *= rstd;
          z[i][slot] = grad[i][slot] * o[i][slot] * weight[slot] * gate.derivative;
          if (valid) grad_weight[slot] += grad[i][slot] * o[i][slot] * gate.value;
          grad[i][slot] *= weight[slot] * gate.value;
        });
        const float dot = quotient(fragment.sum([&](int slot, int) { return grad[i][slot] * o[i][slot]; }),
                                   static_cast<float>(norm.shape.head_v_dim));
        fragment.for_each([&](int slot, int) { grad[i][slot] = rstd * (grad[i][slot] - dot * o[i][slot]); });
      }
      fragment.store_batch(grad, op.grad_o, first, end, col);
      fragment.store_batch(z, op.grad_z, first, end, col);
    }
    fragment.for_each([&](int slot, int index) { *op.partials.at<float>(item, index) = grad_weight[slot]; });
  }
};

}  // namespace tigon::delta
