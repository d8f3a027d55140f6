// Activations, gradients and weights in the FP8 layouts of kernels/fp8/fp8.h.
#pragma once

#include "kernels/fp8/fp8.h"
#include "ops/linear/segments.h"
#include "ops/moe/routing.h"

namespace tigon {

using Fp8Data = Values<uint8_t>;

// A GEMM's input, or the gradient of its output. Each representation is absent until it is computed.
struct Fp8Operand {
  Array values;  // Its shape and dtype are valid even when it has no data.
  // If rows are gathered, `values` and `rowwise` have a row for each token, and all other fields describe the
  // experts' slots.
  const int32_t* index = nullptr;
  int64_t count = values.rows;
  const int32_t* valid_rows = nullptr;  // as in CastToFp8
  Values<float> amaxes;
  Fp8Data rowwise;
  Fp8Data columnwise;
  Values<float> prescaled_amax;

  static Fp8Operand of(const Array& values, const Groups& groups = {});
  // Returns the tokens in the experts' slots, as `Routing::permute` does. The operand can be cast to FP8
  // later only if `needs_rowwise` is set.
  static Fp8Operand routed(const Call& call, const Routing& routing, const Array& tokens, bool by_index,
                           bool needs_rowwise);
  // Rebuilds a [count, cols] input from what the forward pass saved. Both tensors are empty if it saved
  // nothing.
  static Fp8Operand from_saved(const Call& call, const Tensor& columnwise, const Tensor& amaxes,
                               int64_t count, int64_t cols);

  GatheredRows gathered() const { return {values, index, count}; }
  // Appends the two tensors that `from_saved` takes.
  void append_saved(const Call& call, std::vector<Tensor>& results) const;
  // Computes the layouts that are requested and still absent. A gradient passes the `input` of its GEMM, and
  // its columnwise data is then prescaled.
  void cast_to_fp8(const Call& call, bool needs_rowwise, bool needs_columnwise,
                   const Fp8Operand* input = nullptr);

  // These are the two steps that precede the cast in `cast_to_fp8`, for a kernel that casts its own output.
  // `row_amaxes` and `factors` are as in PrescaledAmax.
  CastToFp8 allocate(const Call& call, bool needs_rowwise, bool needs_columnwise);
  void prepare_prescaling(const Call& call, CastToFp8& op, const Fp8Operand& input, const float* row_amaxes,
                          const float* factors = nullptr);
};

inline const int32_t* valid_row_count(const Groups& groups) {
  return groups.offsets != nullptr ? groups.offsets + groups.count : nullptr;
}

// Weights that are stacked as [G, N, K], with one scale for each of the G matrices.
class Fp8Weights {
 public:
  // A `copy` holds both layouts and the amaxes. Without one, each layout is computed when it is first
  // requested.
  Fp8Weights(const Call& call, std::vector<Array> weights, int64_t groups, const OptionalTensor& copy);
  static Fp8Weights of(const Call& call, const std::vector<Tensor>& tensors, const Tensor& copy);

  // To fill the copy, launch the speculative casts, one for each weight, and then call `correct_scales`. The
  // casts use the amaxes that the copy already holds, so the weights are read only once unless a scale has
  // changed. The result does not depend on those previous amaxes.
  std::vector<CastToFp8> speculative_casts();
  void correct_scales();

  const uint8_t* fp8_data(bool is_columnwise);
  const float* amaxes();
  Array dequantized(bool is_columnwise, DType dtype);

 private:
  void compute_amaxes();
  std::vector<CastToFp8> for_each_weight(CastToFp8 op);
  void cast_to_fp8(const CastToFp8& op);

  const Call& call_;
  std::vector<Array> weights_;
  int64_t groups_;
  int64_t rows_ = 0;
  int64_t cols_;
  Fp8Data layouts_[2];
  Values<float> amaxes_;
  Values<float> fragment_amaxes_;
};

}  // namespace tigon
