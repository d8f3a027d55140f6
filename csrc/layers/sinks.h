// A sink says where a parameter's gradient goes, and whether it is written or accumulated there.
#pragma once

#include "layers/call.h"

namespace tigon {

struct Sink {
  Array gradient;  // absent for a frozen parameter, whose gradient is then never computed
  bool accumulate = false;

  bool wanted() const { return gradient.owner.has_value(); }
  // Extends this sink over the rows of `next`, if they directly follow it in the same storage and are written
  // in the same way. Returns whether it did.
  bool extend(const Sink& next);
};

// A backward operator takes one mode for each parameter (0 skip, 1 write, 2 accumulate), and one tensor for
// each mode that is not 0. `take` must be called in the order of the parameters.
class Sinks {
 public:
  Sinks(const Call& call, const std::vector<Tensor>& tensors, const std::vector<int64_t>& modes)
      : call_(call), tensors_(tensors), modes_(modes) {}

  Sink take(const Matrix& parameter);
  // Returns the sinks that follow those of the next `count` parameters.
  Sinks after(size_t count) const;

 private:
  const Call& call_;
  const std::vector<Tensor>& tensors_;
  const std::vector<int64_t>& modes_;
  size_t next_tensor_ = 0;
  size_t next_mode_ = 0;
};

// Computes sink (+)= the sum of x's rows.
void sum_rows(const Call& call, const Array& x, const Sink& sink);
// Sums the rows of the left half of x's columns into `left`, and those of the right half into `right`.
void sum_rows(const Call& call, const Array& x, const Sink& left, const Sink& right);

}  // namespace tigon
