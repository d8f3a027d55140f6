// The parameters that a rank holds under a layout, and those that its rows pass through.
#pragma once

#include <span>

#include "plan/job.h"

namespace tigon {

// In elements of whole tensors, since a rank that has part of a matrix has that many more rows for it.
struct Matrices {
  double dense = 0;
  double dense_trained = 0;
  double banks = 0;
  double banks_trained = 0;
  double adapted_width = 0;  // that one row meets
  // Moved to expand this rank's quantised weights once.
  double dense_expanding_bytes = 0;
  double bank_expanding_bytes = 0;

  bool operator==(const Matrices&) const = default;
  Matrices& operator+=(const Matrices& other);
};

// Those that one group of ranks gathers and reduces, in elements as they are once gathered.
struct Pooled {
  double gathered = 0;
  double in_blocks = 0;  // of those
  double scattered = 0;  // of those, the trained
  double whole = 0;      // trained, and not sharded

  bool operator==(const Pooled&) const = default;
  Pooled& operator+=(const Pooled& other);
};

struct Holdings {
  int64_t layers = 0;
  int64_t recurrent_layers = 0;
  bool is_first = false;
  bool is_last = false;
  Matrices text;
  Matrices tower;
  Matrices mergers;
  Matrices head;
  double frozen = 0;  // elements here
  double trained = 0;
  double quantized_bytes = 0;  // of frozen weights that are not among those
  double expanded_bytes = 0;   // of the largest layer's
  Pooled dense;
  Pooled banks;                // under expert parallelism
  double decoded_with = 0;     // elements that rollouts gather
  double gathering_bytes = 0;  // for the unit that needs most

  bool operator==(const Holdings&) const = default;
  Holdings& operator+=(const Holdings& other);
};

class Inventory {
 public:
  Inventory(const Job& job, const Sizes& sizes);

  const Holdings& at(int64_t place) const { return places_[place]; }

  // Of the pipeline's ranks, with each that differs given once.
  std::vector<Holdings> of_ranks(std::span<const int64_t> stages, std::vector<int64_t>& counts) const;

 private:
  int64_t ranks_;
  std::vector<Holdings> places_;
};

}  // namespace tigon
