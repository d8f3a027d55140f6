// Turns padded or packed rows into one run of tokens, and labels into the rows that the LM head must project.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tigon {

using Indices = std::vector<int32_t>;
using Numbers = std::span<const int64_t>;

constexpr int64_t kIgnoredLabel = -100;

struct RowLayout {
  int64_t rows;
  int64_t width;
  Numbers mask;       // [rows, width] optional: 0 is padding, and a new value starts a new sample
  Numbers positions;  // [axes, rows, width] optional: a sample starts where all are 0 or the first axis falls
  Numbers cu_seqlens;  // optional: samples also start at these counts of real tokens
};

struct Samples {
  Indices source;  // each real token's flat index in the rows
  Indices lengths;
};

Samples find_samples(const RowLayout& layout);

// Returns, for each of `size` positions, the entry of `index` that names it, or -1.
Indices invert(const Indices& index, int64_t size);

// Gives each token the label of the next one in its sample, so that no label crosses a boundary.
std::vector<int64_t> shift_labels(Numbers labels, Numbers lengths);

struct Targets {
  Indices rows;
  Indices tokens;
};

Targets select_targets(Numbers shifted_labels, int64_t vocabulary);

// Throws unless the lengths are positive and add up to `tokens`.
void check_lengths(Numbers lengths, int64_t tokens);

}  // namespace tigon
