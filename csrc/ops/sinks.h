// Where a parameter's gradient goes.
#pragma once

#include "ops/call.h"

namespace tigon {

struct Sink {
  Array gradient;  // absent for a frozen parameter, whose gradient is then never computed
  bool accumulate = false;

  bool wanted() const { return gradient.owner.has_value(); }
  // Takes in the rows of `next`, if they follow these in one tensor's storage and are written the same way.
  bool extend(const Sink& next);
};

// A backward operator takes one mode for each parameter (0 skip, 1 write, 2 accumulate), and one tensor for
// each mode that is not 0. They are taken in the parameters' order.
class Sinks {
 public:
  Sinks(const Call& call, const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes)
      : call_(call), tensors_(tensors), modes_(modes) {}

  Sink take(const Matrix& parameter);

 private:
  const Call& call_;
  const std::vector<Tensor>& tensors_;
  const std::vector<int64_t>& modes_;
  size_t next_tensor_ = 0;
  size_t next_mode_ = 0;
};

// sink (+)= the sum of x's rows.
void sum_rows(const Call& call, const Array& x, const Sink& sink);
// The same for the two halves of x's columns.
void sum_rows(const Call& call, const Array& x, const Sink& left, const Sink& right);

}  // namespace tigon
