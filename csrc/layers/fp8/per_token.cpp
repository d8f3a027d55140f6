#include "layers/fp8/per_token.h"

namespace tigon {

Array rowwise_gemm(const Call& call, const Fp8Operand& a, Fp8Weights& weights, bool is_dgrad) {
  const int64_t m = a.count;
  const int64_t n = is_dgrad ? weights.cols() : weights.rows();
  const int64_t k = a.values.cols;
  const auto a_scales = call.empty<float>({m, 1});
  const auto b_scales = call.empty<float>({1, n});
  call.launch(GemmScales{a.amaxes.data, Fp8::e4m3, weights.amaxes(), m, n, a_scales.data, b_scales.data});
  Array out = call.empty(m, n, DType::bf16);
  scaled_mm({view_bytes(a.rowwise, 0, kE4m3, {m, k}, {k, 1}), a_scales.tensor()},
            {view_bytes(weights.fp8_data(is_dgrad), 0, kE4m3, {k, n}, {1, k}), b_scales.tensor()},
            /*fast_accumulation=*/true, out);
  return out;
}

void tensorwise_wgrad(const Call& call, const Fp8Operand& grad_y, const Fp8Operand& x, int64_t first_col,
                      const Sink& sink) {
  const int64_t m = sink.gradient.rows;
  const int64_t n = sink.gradient.cols;
  const int64_t k = PlainTranspose::padded(x.count).rows;
  const auto a_scale = call.empty<float>({1});
  const auto b_scale = call.empty<float>({1});
  call.launch(GemmScales{grad_y.prescaled_amax.data, Fp8::e5m2, nullptr, 1, 1, a_scale.data, b_scale.data});
  scaled_wgrad(call, {view_bytes(grad_y.columnwise, first_col * k, kE5m2, {m, k}, {k, 1}), a_scale.tensor()},
               {view_bytes(x.columnwise, 0, kE4m3, {k, n}, {1, k}), b_scale.tensor()}, sink);
}

}  // namespace tigon
