// Activations, gradients and weights in the FP8 layouts of kernels/fp8/fp8.h or kernels/mxfp8/mxfp8.h.
#pragma once

#include "kernels/fp8/fp8.h"
#include "kernels/mxfp8/mxfp8.h"
#include "layers/fp8/recipe.h"
#include "layers/fp8/scaled_mm.h"
#include "layers/linear/segments.h"
#include "layers/moe/routing.h"

namespace tigon {

constexpr const char* kInputNotSaved =
    "a weight's gradient needs the input, which the forward pass did not save";

// The dtype to which emulated GEMMs dequantise their operands.
inline DType emulation_dtype(const Call& call) { return call.gpu() != nullptr ? DType::bf16 : DType::f32; }

// A GEMM's input, or the gradient of its output. Each representation is absent until it is computed.
// MXFP8 has no amaxes, since each layout holds its own scales.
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
  // Returns the tokens in the experts' slots, as `Routing::permute` does. The operand can be cast with
  // per-token scales later only if `needs_rowwise` is set.
  static Fp8Operand routed(const Call& call, const Routing& routing, const Array& tokens, bool by_index,
                           bool needs_rowwise);

  GatheredRows gathered() const { return {values, index, count}; }
  // This is `Fp8Projection::cast` with per-token scales.
  void cast_to_fp8(const Call& call, bool needs_rowwise, bool needs_columnwise,
                   const Fp8Operand* input = nullptr, bool is_plain_transpose = false);

  // These are the two steps that precede the cast in `cast_to_fp8`, for a kernel that casts its own output.
  // `row_amaxes` and `factors` are as in PrescaledAmax.
  CastToFp8 allocate(const Call& call, bool needs_rowwise, bool needs_columnwise,
                     bool is_plain_transpose = false);
  void prepare_prescaling(const Call& call, CastToFp8& op, const Fp8Operand& input, const float* row_amaxes,
                          const float* factors = nullptr);
};

inline const int32_t* valid_row_count(const Groups& groups) {
  return groups.offsets != nullptr ? groups.offsets + groups.count : nullptr;
}

// Weights that are stacked as [G, N, K]. Outside MXFP8, each of the G matrices has one scale.
class Fp8Weights {
 public:
  // A `copy` holds both layouts and any amaxes. Without one, each layout is computed when it is first
  // requested.
  Fp8Weights(const Call& call, const Fp8Recipe& recipe, std::vector<Array> weights, int64_t groups,
             const OptionalTensor& copy);
  static Fp8Weights of(const Call& call, const std::string& recipe, const std::vector<Tensor>& tensors,
                       const Tensor& copy);

  void fill_copy();
  // Outside MXFP8, that launches the speculative casts, one for each weight, and calls `correct_scales`. The
  // casts use the amaxes that the copy already holds, so the weights are read only once unless a scale has
  // changed. The result does not depend on those previous amaxes.
  std::vector<CastToFp8> speculative_casts();
  void correct_scales();

  const Fp8Data& fp8_data(bool is_columnwise);
  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  MxLayout mx_layout() const { return {rows_, cols_, groups_}; }
  const float* amaxes();
  Array dequantized(bool is_columnwise, DType dtype);

 private:
  int64_t layout_bytes() const { return recipe_.is_mx ? mx_layout().bytes(false) : rows_ * cols_; }
  void compute_amaxes();
  std::vector<CastToFp8> for_each_weight(CastToFp8 op);
  void cast_to_fp8(const CastToFp8& op);
  void cast_to_mxfp8(uint8_t* rowwise, uint8_t* columnwise) const;
  // The columnwise data that a speculative cast can write. A plain transpose is made afterwards.
  uint8_t* columnwise_tiles() const { return recipe_.is_plain_transpose() ? nullptr : layouts_[1].data; }

  const Call& call_;
  Fp8Recipe recipe_;
  std::vector<Array> weights_;
  int64_t groups_;
  int64_t rows_ = 0;
  int64_t cols_;
  Fp8Data layouts_[2];
  Values<float> amaxes_;
  Values<float> fragment_amaxes_;
};

}  // namespace tigon
