// The causal convolution, SiLU and L2 norms. A team runs down one head of one chunk, so each input is read
// once.
#pragma once

#include "kernels/activation/curve.h"
#include "kernels/delta/head_fragment.h"

namespace tigon::delta {

constexpr float kL2Eps = 1e-6F;
constexpr int kLastTap = kMaxConvTaps - 1;

TIGON_INLINE int qkv_heads(const DeltaShape& shape) { return 2 * shape.key_heads + shape.value_heads; }

// The position of one head within [q | k | v].
struct QkvHead {
  bool normalized;
  int col;
  int dim;
  float scale;

  TIGON_INLINE QkvHead(const DeltaShape& shape, int head)
      : normalized(head < 2 * shape.key_heads),
        col(normalized ? head * shape.head_k_dim
                       : 2 * shape.key_width() + (head - 2 * shape.key_heads) * shape.head_v_dim),
        dim(normalized ? shape.head_k_dim : shape.head_v_dim),
        scale(head < shape.key_heads ? 1.0F / sqrtf(static_cast<float>(shape.head_k_dim)) : 1.0F) {}
};

// The convolution's sliding window: its latest inputs and their taps. A shorter convolution is padded with
// leading taps of zero.
template <class Fragment>
struct ConvWindow {
  typename Fragment::Values taps[kMaxConvTaps]{};
  typename Fragment::Values inputs[kMaxConvTaps]{};

  TIGON_INLINE ConvWindow(const Fragment& fragment, const Matrix& x, const Matrix& weights,
                          const Chunk& chunk, int col) {
    for_each_tap(fragment, weights, [&](int tap, int weight_col, int slot, int index) {
      taps[tap][slot] = element(weights, col + index, weight_col);
    });
    if (chunk.starts_sequence()) return;
    TIGON_UNROLL
    for (int tap = 1; tap < kMaxConvTaps; ++tap)
      fragment.load(inputs[tap], x, chunk.first_row - kMaxConvTaps + tap, col);
  }

  // Calls body(tap, weight_col, slot, index), where `weight_col` is the tap's column in `weights`.
  template <class Body>
  static TIGON_INLINE void for_each_tap(const Fragment& fragment, const Matrix& weights, const Body& body) {
    TIGON_UNROLL
    for (int tap = 0; tap < kMaxConvTaps; ++tap) {
      const int weight_col = tap - kMaxConvTaps + static_cast<int>(weights.cols);
      if (weight_col >= 0)
        fragment.for_each([&](int slot, int index) { body(tap, weight_col, slot, index); });
    }
  }

  TIGON_INLINE ValueAndDerivative push(int slot, float input) {
    float sum = 0.0F;
    TIGON_UNROLL
    for (int tap = 0; tap < kMaxConvTaps; ++tap) {
      inputs[tap][slot] = tap < kLastTap ? inputs[tap + 1][slot] : input;
      sum += taps[tap][slot] * inputs[tap][slot];
    }
    return evaluate_activation<Activation::swiglu>(sum);
  }
};

template <class Config>
struct ConvChunk {
  DeltaConv op;

  template <class Team>
  TIGON_INLINE void operator()(Team /*team*/, int64_t item) const {
    using Fragment = HeadFragment<Config, Team>;
    const Chunk chunk = op.chunks.table[item / qkv_heads(op.shape)];
    if (chunk.rows() == 0) return;
    const QkvHead head(op.shape, static_cast<int>(item % qkv_heads(op.shape)));
    const Fragment fragment(head.dim);
    ConvWindow<Fragment> window(fragment, op.x, op.taps, chunk, head.col);
    const bool has_conv_state = !Config::kIsExactDim && op.conv_state.present();
    const int64_t state_row = chunk.seq * op.x.cols + head.col;
    if (has_conv_state) {
      window.for_each_tap(fragment, op.taps, [&](int tap, int weight_col, int slot, int index) {
        window.inputs[tap][slot] = element(op.conv_state, state_row + index, weight_col);
      });
    }

    const int end = chunk.first_row + chunk.rows();
    for (int first = chunk.first_row; first < end; first += Config::kBatch) {
      typename Fragment::Values batch[Config::kBatch]{};
      fragment.load_batch(batch, op.x, first, end, head.col);
      fragment.prefetch(op.x, first, end, head.col);
      TIGON_UNROLL
      for (auto& y : batch)
        fragment.for_each([&](int slot, int) { y[slot] = window.push(slot, y[slot]).value; });
      if (head.normalized) {
        TIGON_UNROLL
        for (auto& y : batch) {
          const float squares = fragment.sum([&](int slot, int) { return y[slot] * y[slot]; });
          const float factor = head.scale * inverse_sqrt(squares + kL2Eps);
          fragment.for_each([&](int slot, int) { y[slot] *= factor; });
        }
      }
      fragment.store_batch(batch, op.qkv, first, end, head.col);
    }

    if (has_conv_state) {
      window.for_each_tap(fragment, op.taps, [&](int tap, int weight_col, int slot, int index) {
        set_element(op.conv_state, state_row + index, weight_col, window.inputs[tap][slot]);
      });
    }
  }
};

template <class Config>
struct ConvChunkBackward {
  DeltaConvBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team /*team*/, int64_t item) const {
    using Fragment = HeadFragment<Config, Team>;
    const int64_t chunk_index = item / qkv_heads(op.shape);
    const Chunk chunk = op.chunks.table[chunk_index];
    const QkvHead head(op.shape, static_cast<int>(item % qkv_heads(op.shape)));
    const Fragment fragment(head.dim);
    typename Fragment::Values grad_taps[kMaxConvTaps]{};
    if (chunk.rows() > 0) backward_rows(fragment, chunk, head, grad_taps);
    if (!op.partials.present()) return;
    ConvWindow<Fragment>::for_each_tap(fragment, op.taps, [&](int tap, int weight_col, int slot, int index) {
      *op.partials.at<float>(chunk_index, (head.col + index) * op.taps.cols + weight_col) =
          grad_taps[tap][slot];
    });
  }

  // An input's gradient is complete only kLastTap rows later, so the loop runs that far into the next chunk.
  template <class Fragment, class Values>
  TIGON_INLINE void backward_rows(const Fragment& fragment, const Chunk& chunk, const QkvHead& head,
                                  Values (&grad_taps)[kMaxConvTaps]) const {
    ConvWindow<Fragment> window(fragment, op.x, op.taps, chunk, head.col);
    Values pending[kMaxConvTaps]{};  // the gradients of the window's inputs
    const int end = chunk.first_row + chunk.rows();
    for (int first = chunk.first_row; first < end + kLastTap; first += Config::kBatch) {
      Values inputs[Config::kBatch]{};
      Values grads[Config::kBatch]{};
      fragment.load_batch(inputs, op.x, first, chunk.seq_end, head.col);
      fragment.load_batch(grads, op.grad_qkv, first, chunk.seq_end, head.col);
      fragment.prefetch(op.x, first, end, head.col);
      fragment.prefetch(op.grad_qkv, first, end, head.col);
      TIGON_UNROLL
      for (int i = 0; i < Config::kBatch; ++i) {
        const int row = first + i;
        activation_backward(fragment, head, window, inputs[i], grads[i]);
        fragment.for_each([&](int slot, int) {
          const float grad = row < chunk.seq_end ? grads[i][slot] : 0.0F;
          const float chunk_grad = row < end ? grad : 0.0F;
          TIGON_UNROLL
          for (int tap = 0; tap < kMaxConvTaps; ++tap) {
            pending[tap][slot] =
                (tap < kLastTap ? pending[tap + 1][slot] : 0.0F) + grad * window.taps[tap][slot];
            grad_taps[tap][slot] += chunk_grad * window.inputs[tap][slot];
          }
        });
        const int complete_row = row - kLastTap;
        if (complete_row >= chunk.first_row && complete_row < end)
          fragment.store(pending[0], op.grad_x, complete_row, head.col);
      }
    }
  }

  // Pushes `input` into the window, and backpropagates `grad` through the L2 norm and SiLU in place.
  template <class Fragment, class Values>
  static TIGON_INLINE void activation_backward(const Fragment& fragment, const QkvHead& head,
                                               ConvWindow<Fragment>& window, const Values& input,
                                               Values& grad) {
    Values y{};
    Values derivative{};
    fragment.for_each([&](int slot, int) {
      const ValueAndDerivative silu = window.push(slot, input[slot]);
      y[slot] = silu.value;
      derivative[slot] = silu.derivative;
    });
    if (head.normalized) {
      const float inv_norm =
          inverse_sqrt(fragment.sum([&](int slot, int) { return y[slot] * y[slot]; }) + kL2Eps);
      const float dot =
          fragment.sum([&](int slot, int) { return y[slot] * grad[slot]; }) * inv_norm * inv_norm;
      fragment.for_each(
          [&](int slot, int) { grad[slot] = head.scale * inv_norm * (grad[slot] - dot * y[slot]); });
    }
    fragment.for_each([&](int slot, int) { grad[slot] *= derivative[slot]; });
  }
};

}  // namespace tigon::delta
