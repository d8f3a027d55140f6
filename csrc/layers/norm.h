#pragma once

#include "kernels/norm/norm.h"
#include "layers/sinks.h"

namespace tigon {

// A norm's parameters are the first two of a list: its weight, and its bias or None.
class Norm {
 public:
  Norm(const Call& call, const std::vector<OptionalTensor>& parameters, int64_t width,
       const std::string& kind)
      : call_(call), centered_(kind == "layer"), offset_(kind == "rms_from_one" ? 1.0F : 0.0F) {
    call.require(centered_ || offset_ != 0 || kind == "rms", "kind is '", kind,
                 "'. Use rms, rms_from_one or layer.");
    call.require(parameters.size() >= 2 && parameters[0],
                 "parameters must start with the norm's weight and bias");
    call.require(centered_ || !parameters[1], "RMSNorm takes no bias");
    weight_ = call.input(parameters[0], "the norm's weight", 1, width);
    bias_ = call.input(parameters[1], "the norm's bias", 1, width);
  }

  void take_sinks(Sinks& sinks) {
    weight_sink_ = sinks.take(weight_);
    bias_sink_ = sinks.take(bias_);
  }

  // Returns whether y is x with its rows and columns scaled, by rstd and by offset + weight.
  bool only_scales() const { return !centered_; }
  const Array& weight() const { return weight_; }
  float offset() const { return offset_; }
  const RowMoments* moments_of(const Tensor& moments, const Array& x) const {
    return reinterpret_cast<const RowMoments*>(call_.values<float>(moments, "moments", 2 * x.rows).data);
  }

  // Returns the op, for a caller that extends it, and the tensor for each row's mean and rstd.
  std::pair<NormForward, Tensor> describe_forward(const Array& x, double eps, const Array& y) const {
    const auto moments = call_.empty<float>({x.rows, 2});
    return {{.x = x,
             .weight = weight_,
             .bias = bias_,
             .eps = static_cast<float>(eps),
             .centered = centered_,
             .y = y,
             .moments = reinterpret_cast<RowMoments*>(moments.data),
             .offset = offset_},
            moments.tensor()};
  }

  // Returns each row's mean and rstd.
  Tensor forward(const Array& x, const Array& delta, double eps, const Array& sum, const Array& y) const {
    auto [op, moments] = describe_forward(x, eps, y);
    op.delta = delta;
    op.sum = sum;
    call_.launch(op);
    return moments;
  }

  Array backward(const Array& sum, const Tensor& moments, const Array& grad_y, const OptionalTensor& grad_sum,
                 const Array& y) const {
    const auto saved = call_.values<float>(moments, "moments", 2 * sum.rows);
    const Array grad_residual = call_.input(grad_sum, "grad_sum", sum.rows, sum.cols);
    Array grad_x = call_.empty(sum.rows, sum.cols, sum.dtype);
    NormBackward op{.sum = sum,
                    .grad_y = grad_y,
                    .grad_sum = grad_residual,
                    .weight = weight_,
                    .bias = bias_,
                    .moments = reinterpret_cast<const RowMoments*>(saved.data),
                    .centered = centered_,
                    .grad_x = grad_x,
                    .y = y,
                    .offset = offset_};
    const int64_t slices =
        call_.on_backend([&](const auto& backend) { return norm_partial_rows(op, backend); });
    const Array partials = call_.empty(slices, (centered_ ? 2 : 1) * sum.cols, DType::f32);
    op.partials = partials;
    call_.launch(op);
    centered_ ? sum_rows(call_, partials, weight_sink_, bias_sink_) : sum_rows(call_, partials, weight_sink_);
    return grad_x;
  }

 private:
  const Call& call_;
  bool centered_;
  float offset_;
  Array weight_;
  Array bias_;
  Sink weight_sink_;
  Sink bias_sink_;
};

}  // namespace tigon
