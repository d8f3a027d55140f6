// Every matrix product goes through here. Operands share a dtype, and sums are fp32.
#pragma once

#include "ops/sinks.h"

namespace tigon {

// out = addend + a x b, or a x b^T. The addend is optional, may be one row for all, and may be `out`.
void multiply(const Call& call, const Array& a, const Array& b, bool transposed, const Array& addend,
              const Array& out);

// sink (+)= scale * (seed + a^T x b). The seed (fp32) and the scale (on the device) are optional.
void outer_product(const Call& call, const Array& a, const Array& b, const Sink& sink, const Array& seed = {},
                   const float* scale = nullptr);

// The same two for groups of rows, with one matrix of `b` or of the sink for each. See
// kernels/matmul/matmul.h.
struct Groups {
  const int32_t* offsets;
  int64_t count;
};
Array multiply_groups(const Call& call, const Groups& groups, const Array& a, const Array& b,
                      bool transposed);
void outer_product_groups(const Call& call, const Groups& groups, const Array& a, const Array& b,
                          const Sink& sink);

// y = x W^T + bias, where W is segments that need not be adjacent, such as q, k and v.
class Projection {
 public:
  // Reads (weight, bias or None) pairs from parameters[first] on, for inputs `depth` wide.
  Projection(const Call& call, const std::vector<OptionalTensor>& parameters, size_t first, int64_t depth);

  int64_t width() const { return width_; }
  // Takes a sink for each weight and bias, and says whether any weight wants its gradient.
  bool take_sinks(Sinks& sinks);

  // With a residual, the result is their sum, in the residual's dtype.
  Array forward(const Array& x, const Array& residual = {}) const;
  Array input_gradient(const Array& grad_y) const;
  void parameter_gradients(const Array& grad_y, const Array& x) const;

 private:
  struct Segment {
    int64_t first_column;
    Array weight;
    Array bias;
    Sink weight_sink;
    Sink bias_sink;

    Array part_of(const Array& y) const { return y.columns(first_column, weight.rows); }
  };

  const Call& call_;
  std::vector<Segment> segments_;
  int64_t depth_;
  int64_t width_ = 0;
};

}  // namespace tigon
