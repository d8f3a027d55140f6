// The convolution and the L2 norms. A team walks down one head of one chunk, so each input is read once.
#pragma once

#include "kernels/activation/curve.h"
#include "kernels/delta/share.h"

namespace tigon::delta {

constexpr float kL2Eps = 1e-6F;
constexpr int kLastTap = kMaxDeltaTaps - 1;

TIGON_INLINE int mixed_heads(const DeltaShape& shape) { return 2 * shape.key_heads + shape.heads; }

// One of the heads of [q | k | v].
struct MixedHead {
  bool normalized;
  int col;
  int size;
  float scale;

  TIGON_INLINE MixedHead(const DeltaShape& shape, int head)
      : normalized(head < 2 * shape.key_heads),
        col(normalized ? head * shape.key_size
                       : 2 * shape.key_width() + (head - 2 * shape.key_heads) * shape.value_size),
        size(normalized ? shape.key_size : shape.value_size),
        scale(head < shape.key_heads ? 1.0F / sqrtf(static_cast<float>(shape.key_size)) : 1.0F) {}
};

// The latest inputs and their taps. A shorter convolution has leading taps of zero.
template <class Own>
struct Window {
  typename Own::Values taps[kMaxDeltaTaps]{};
  typename Own::Values inputs[kMaxDeltaTaps]{};

  TIGON_INLINE Window(const Own& own, const Matrix& x, const Matrix& weights, const Chunk& chunk, int col) {
    each_tap(own, weights, [&](int tap, int stored, int slot, int index) {
      taps[tap][slot] = element(weights, col + index, stored);
    });
    if (chunk.opens()) return;
    TIGON_UNROLL
    for (int tap = 1; tap < kMaxDeltaTaps; ++tap)
      own.load(inputs[tap], x, chunk.first - kMaxDeltaTaps + tap, col);
  }

  // `stored` is the tap's column in `weights`.
  template <class Body>
  static TIGON_INLINE void each_tap(const Own& own, const Matrix& weights, const Body& body) {
    TIGON_UNROLL
    for (int tap = 0; tap < kMaxDeltaTaps; ++tap) {
      const int stored = tap - kMaxDeltaTaps + static_cast<int>(weights.cols);
      if (stored >= 0) own.each([&](int slot, int index) { body(tap, stored, slot, index); });
    }
  }

  TIGON_INLINE Curve push(int slot, float input) {
    float sum = 0.0F;
    TIGON_UNROLL
    for (int tap = 0; tap < kMaxDeltaTaps; ++tap) {
      inputs[tap][slot] = tap < kLastTap ? inputs[tap + 1][slot] : input;
      sum += taps[tap][slot] * inputs[tap][slot];
    }
    return curve<Activation::swiglu>(sum);
  }
};

template <class Heads>
struct MixChunk {
  DeltaMix op;

  template <class Team>
  TIGON_INLINE void operator()(Team /*team*/, int64_t item) const {
    using Own = Share<Heads, Team>;
    const Chunk chunk = op.chunks.table[item / mixed_heads(op.shape)];
    if (chunk.rows() == 0) return;
    const MixedHead head(op.shape, static_cast<int>(item % mixed_heads(op.shape)));
    const Own own(head.size);
    Window<Own> window(own, op.x, op.taps, chunk, head.col);
    const bool resumes = !Heads::kExact && op.recent.present();
    const int64_t recent_row = chunk.sample * op.x.cols + head.col;
    if (resumes) {
      window.each_tap(own, op.taps, [&](int tap, int stored, int slot, int index) {
        window.inputs[tap][slot] = element(op.recent, recent_row + index, stored);
      });
    }

    const int end = chunk.first + chunk.rows();
    for (int first = chunk.first; first < end; first += Heads::kBatch) {
      typename Own::Values batch[Heads::kBatch]{};
      own.load_batch(batch, op.x, first, end, head.col);
      own.expect(op.x, first, end, head.col);
      TIGON_UNROLL
      for (auto& y : batch) own.each([&](int slot, int) { y[slot] = window.push(slot, y[slot]).value; });
      if (head.normalized) {
        TIGON_UNROLL
        for (auto& y : batch) {
          const float squares = own.sum([&](int slot, int) { return y[slot] * y[slot]; });
          const float factor = head.scale * inverse_sqrt(squares + kL2Eps);
          own.each([&](int slot, int) { y[slot] *= factor; });
        }
      }
      own.store_batch(batch, op.mixed, first, end, head.col);
    }

    if (resumes) {
      window.each_tap(own, op.taps, [&](int tap, int stored, int slot, int index) {
        set_element(op.recent, recent_row + index, stored, window.inputs[tap][slot]);
      });
    }
  }
};

template <class Heads>
struct MixChunkBackward {
  DeltaMixBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team /*team*/, int64_t item) const {
    using Own = Share<Heads, Team>;
    const int64_t number = item / mixed_heads(op.shape);
    const Chunk chunk = op.chunks.table[number];
    const MixedHead head(op.shape, static_cast<int>(item % mixed_heads(op.shape)));
    const Own own(head.size);
    typename Own::Values grad_taps[kMaxDeltaTaps]{};
    if (chunk.rows() > 0) walk(own, chunk, head, grad_taps);
    if (!op.partials.present()) return;
    Window<Own>::each_tap(own, op.taps, [&](int tap, int stored, int slot, int index) {
      *op.partials.at<float>(number, (head.col + index) * op.taps.cols + stored) = grad_taps[tap][slot];
    });
  }

  // An input's gradient is whole kLastTap rows later, so the walk goes that far into the next chunk.
  template <class Own, class Values>
  TIGON_INLINE void walk(const Own& own, const Chunk& chunk, const MixedHead& head,
                         Values (&grad_taps)[kMaxDeltaTaps]) const {
    Window<Own> window(own, op.x, op.taps, chunk, head.col);
    Values pending[kMaxDeltaTaps]{};  // the gradients of the window's inputs
    const int end = chunk.first + chunk.rows();
    for (int first = chunk.first; first < end + kLastTap; first += Heads::kBatch) {
      Values inputs[Heads::kBatch]{};
      Values grads[Heads::kBatch]{};
      own.load_batch(inputs, op.x, first, chunk.end, head.col);
      own.load_batch(grads, op.grad_mixed, first, chunk.end, head.col);
      own.expect(op.x, first, end, head.col);
      own.expect(op.grad_mixed, first, end, head.col);
      TIGON_UNROLL
      for (int i = 0; i < Heads::kBatch; ++i) {
        const int row = first + i;
        differentiate(own, head, window, inputs[i], grads[i]);
        own.each([&](int slot, int) {
          const float grad = row < chunk.end ? grads[i][slot] : 0.0F;
          const float own_grad = row < end ? grad : 0.0F;
          TIGON_UNROLL
          for (int tap = 0; tap < kMaxDeltaTaps; ++tap) {
            pending[tap][slot] =
                (tap < kLastTap ? pending[tap + 1][slot] : 0.0F) + grad * window.taps[tap][slot];
            grad_taps[tap][slot] += own_grad * window.inputs[tap][slot];
          }
        });
        const int whole = row - kLastTap;
        if (whole >= chunk.first && whole < end) own.store(pending[0], op.grad_x, whole, head.col);
      }
    }
  }

  // Moves the window on to `input`, and turns its result's gradient into that of the convolution's sum.
  template <class Own, class Values>
  static TIGON_INLINE void differentiate(const Own& own, const MixedHead& head, Window<Own>& window,
                                         const Values& input, Values& grad) {
    Values y{};
    Values slope{};
    own.each([&](int slot, int) {
      const Curve silu = window.push(slot, input[slot]);
      y[slot] = silu.value;
      slope[slot] = silu.slope;
    });
    if (head.normalized) {
      const float inverse = inverse_sqrt(own.sum([&](int slot, int) { return y[slot] * y[slot]; }) + kL2Eps);
      const float along = own.sum([&](int slot, int) { return y[slot] * grad[slot]; }) * inverse * inverse;
      own.each([&](int slot, int) { grad[slot] = head.scale * inverse * (grad[slot] - along * y[slot]); });
    }
    own.each([&](int slot, int) { grad[slot] *= slope[slot]; });
  }
};

}  // namespace tigon::delta
