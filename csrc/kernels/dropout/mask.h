#pragma once

#include "core/arithmetic.h"

namespace tigon {

// Dropout's mask, which is the same on every device. Element (row, col) is kept if
//   hash_bits(hash_bits(hash_bits(seed) + hash_bits(row)) ^ col * 0x9e3779b9) >> 8  >=  rate * 2^24.
//
// Hashing an element takes longer than reading it from memory, so the outer hash is taken apart. Its first
// xor-shift distributes over the xor, and moves into a key for the row and a key for the column. Its last
// xor-shift matters only if the upper half equals the threshold's, so it becomes an xor with a constant.
class DropoutMask {
 public:
  TIGON_INLINE explicit DropoutMask(float rate) : threshold_(static_cast<uint32_t>(rate * 0x1p24F) << 8) {}

  static TIGON_INLINE uint32_t row_key(int32_t seed, int64_t row) {
    return xor_shift(hash_bits(hash_bits(seed) + hash_bits(static_cast<uint32_t>(row))));
  }
  static TIGON_INLINE uint32_t column_key(int64_t col) {
    return xor_shift(static_cast<uint32_t>(col) * 0x9e3779b9U);
  }

  // Takes an element's two keys, in either order.
  TIGON_INLINE bool keeps(uint32_t key, uint32_t other_key) const {
    uint32_t bits = (key ^ other_key) * 0x85ebca6bU;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
    return (bits ^ (threshold_ >> 16)) >= threshold_;
  }

 private:
  static TIGON_INLINE uint32_t xor_shift(uint32_t bits) { return bits ^ (bits >> 16); }

  uint32_t threshold_;
};

}  // namespace tigon
