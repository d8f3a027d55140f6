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

}  // namespace tigon
