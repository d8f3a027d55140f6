// The gates before the recurrence, and the gated norm after it.
#pragma once

#include "kernels/activation/curve.h"
#include "kernels/delta/share.h"

namespace tigon::delta {

// The library's functions, not the fast ones: an error in a decay is repeated at every token.
TIGON_INLINE float softplus(float x) { return larger(x, 0.0F) + log1pf(expf(-fabsf(x))); }

struct GatePair {
  DeltaGates op;

  TIGON_INLINE void operator()(int64_t row, int64_t head) const {
    const int64_t second = op.log_rate.cols + head;
    const float step = softplus(element(op.logits, row, second) + element(op.step_bias, 0, head));
    *op.gates.at<float>(row, head) = sigmoid(element(op.logits, row, head));
    *op.gates.at<float>(row, second) = -expf(element(op.log_rate, 0, head)) * step;
  }
};

struct GateChunkBackward {
  DeltaGatesBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    const int64_t number = item / op.log_rate.cols;
    const int64_t head = item % op.log_rate.cols;
    const int64_t second = op.log_rate.cols + head;
    const Chunk chunk = op.chunks.table[number];
    const float rate = expf(element(op.log_rate, 0, head));
    typename Team::Sum rate_share = 0;
    typename Team::Sum bias_share = 0;
    for (int row = chunk.first + team.lane(); row < chunk.first + chunk.rows(); row += Team::size) {
      const float grad_b = *op.grad_gates.at<float>(row, head) * sigmoid(-element(op.logits, row, head));
      const float a = element(op.logits, row, second) + element(op.step_bias, 0, head);
      const float grad_step = -rate * *op.grad_gates.at<float>(row, second);
      const float grad_a = grad_step * sigmoid(a);
      set_element(op.grad_logits, row, head, grad_b);
      set_element(op.grad_logits, row, second, grad_a);
      rate_share += grad_step * softplus(a);
      bias_share += grad_a;
    }
    const float grad_rate = team.sum(rate_share);
    const float grad_bias = team.sum(bias_share);
    if (team.lane() != 0) return;
    *op.partials.at<float>(number, head) = grad_rate;
    *op.partials.at<float>(number, second) = grad_bias;
  }
};

template <class Own, class Values>
TIGON_INLINE float inverse_rms(const Own& own, const Values& o, const GatedNorm& op) {
  const float squares = own.sum([&](int slot, int) { return o[slot] * o[slot]; });
  return inverse_sqrt(quotient(squares, static_cast<float>(op.shape.value_size)) + op.eps);
}

template <class Heads>
struct NormChunk {
  GatedNorm op;

  template <class Team>
  TIGON_INLINE void operator()(Team /*team*/, int64_t item) const {
    using Values = typename Share<Heads, Team>::Values;
    const Share<Heads, Team> own(op.shape.value_size);
    const Chunk chunk = op.chunks.table[item / op.shape.heads];
    const int col = static_cast<int>(item % op.shape.heads) * op.shape.value_size;
    const int end = chunk.first + chunk.rows();
    Values weight{};
    own.each([&](int slot, int index) { weight[slot] = element(op.weight, 0, index); });
    for (int first = chunk.first; first < end; first += Heads::kBatch) {
      Values o[Heads::kBatch]{};
      Values z[Heads::kBatch]{};
      own.load_batch(o, op.o, first, end, col);
      own.load_batch(z, op.z, first, end, col);
      TIGON_UNROLL
      for (int i = 0; i < Heads::kBatch; ++i) {
        const float inverse = inverse_rms(own, o[i], op);
        own.each([&](int slot, int) {
          o[i][slot] *= inverse * weight[slot] * curve<Activation::swiglu>(z[i][slot]).value;
        });
      }
      own.store_batch(o, op.y, first, end, col);
    }
  }
};

template <class Heads>
struct NormChunkBackward {
  GatedNormBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team /*team*/, int64_t item) const {
    using Values = typename Share<Heads, Team>::Values;
    const GatedNorm& norm = op.forward;
    const Share<Heads, Team> own(norm.shape.value_size);
    const Chunk chunk = norm.chunks.table[item / norm.shape.heads];
    const int col = static_cast<int>(item % norm.shape.heads) * norm.shape.value_size;
    const int end = chunk.first + chunk.rows();
    Values weight{};
    Values grad_weight{};
    own.each([&](int slot, int index) { weight[slot] = element(norm.weight, 0, index); });
    for (int first = chunk.first; first < end; first += Heads::kBatch) {
      Values o[Heads::kBatch]{};
      Values z[Heads::kBatch]{};  // and then its gradient
      Values grad[Heads::kBatch]{};
      own.load_batch(o, norm.o, first, end, col);
      own.load_batch(z, norm.z, first, end, col);
      own.load_batch(grad, op.grad_y, first, end, col);
      TIGON_UNROLL
      for (int i = 0; i < Heads::kBatch; ++i) {
        const bool real = first + i < end;
        const float inverse = inverse_rms(own, o[i], norm);
        own.each([&](int slot, int) {
          const Curve gate = curve<Activation::swiglu>(z[i][slot]);
          o[i][slot] *= inverse;
          z[i][slot] = grad[i][slot] * o[i][slot] * weight[slot] * gate.slope;
          if (real) grad_weight[slot] += grad[i][slot] * o[i][slot] * gate.value;
          grad[i][slot] *= weight[slot] * gate.value;
        });
        const float along = quotient(own.sum([&](int slot, int) { return grad[i][slot] * o[i][slot]; }),
                                     static_cast<float>(norm.shape.value_size));
        own.each([&](int slot, int) { grad[i][slot] = inverse * (grad[i][slot] - along * o[i][slot]); });
      }
      own.store_batch(grad, op.grad_o, first, end, col);
      own.store_batch(z, op.grad_z, first, end, col);
    }
    own.each([&](int slot, int index) { *op.partials.at<float>(item, index) = grad_weight[slot]; });
  }
};

}  // namespace tigon::delta
