// Activations, gradients and weights in the FP8 layouts of kernels/fp8/fp8.h.
#pragma once

#include "kernels/fp8/fp8.h"
#include "ops/linear/segments.h"
#include "ops/moe/routing.h"

namespace tigon {

using Codes = Values<uint8_t>;

// A product's input, or its output's gradient. Each form is absent until something makes it.
struct Fp8Operand {
  Array values;  // Its shape and dtype hold even where it has no data.
  // If rows are picked, `values` and `rows` are the tokens', and all else is the slots'.
  const int32_t* index = nullptr;
  int64_t count = values.rows;
  const int32_t* live = nullptr;  // as in ToFp8
  Values<float> peaks;
  Codes rows;
  Codes slabs;
  Values<float> folded_peak;

  static Fp8Operand of(const Array& values, const Groups& groups = {});
  // The tokens in the experts' slots, as Routing::in_slots. Only `in_rows` can they be encoded.
  static Fp8Operand routed(const Call& call, const Routing& routing, const Array& tokens, bool by_index,
                           bool in_rows);
  // What a forward pass has kept of a [count, cols] input. Both tensors are empty if it kept nothing.
  static Fp8Operand kept(const Call& call, const Tensor& slabs, const Tensor& peaks, int64_t count,
                         int64_t cols);

  GatheredRows picked() const { return {values, index, count}; }
  // Appends the two tensors that `kept` takes.
  void keep(const Call& call, std::vector<Tensor>& results) const;
  // Makes those that are asked for and absent. With the `input` of its product, slabs are a gradient's.
  void encode(const Call& call, bool in_rows, bool in_slabs, const Fp8Operand* input = nullptr);

  // The two halves of that, for a kernel that encodes what it computes. `sizes` and `factors` are
  // FoldedPeak's.
  ToFp8 make_room(const Call& call, bool in_rows, bool in_slabs);
  void fold(const Call& call, ToFp8& op, const Fp8Operand& input, const float* sizes,
            const float* factors = nullptr);
};

inline const int32_t* live_rows(const Groups& groups) {
  return groups.offsets != nullptr ? groups.offsets + groups.count : nullptr;
}

// Weights stacked as [G, N, K], with one scale for each of the G.
class Fp8Weights {
 public:
  // A `copy` holds both layouts and the peaks. Without one, each layout is made when it is first asked for.
  Fp8Weights(const Call& call, std::vector<Array> weights, int64_t groups, const OptionalTensor& copy);
  static Fp8Weights of(const Call& call, const std::vector<Tensor>& tensors, const Tensor& copy);

  // To fill the copy, run the guesses, one for each weight, and mend. The peaks that it holds are the guess,
  // so the weights are read once. Any guess gives the same result.
  std::vector<ToFp8> guesses();
  void mend();

  const uint8_t* codes(bool in_slabs);
  const float* peaks();
  Array expanded(bool in_slabs, DType dtype);

 private:
  void find_peaks();
  std::vector<ToFp8> for_each_weight(ToFp8 op);
  void encode(const ToFp8& op);

  const Call& call_;
  std::vector<Array> weights_;
  int64_t groups_;
  int64_t rows_ = 0;
  int64_t cols_;
  Codes layouts_[2];
  Values<float> peaks_;
  Values<float> of_patches_;
};

}  // namespace tigon
