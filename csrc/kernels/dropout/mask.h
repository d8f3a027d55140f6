#pragma once

#include "core/arithmetic.h"

namespace tigon {

// Dropout's mask, which is the same on every device. Each row and each column has an odd 32-bit key. With v
// the product of an element's two keys, the element is kept if v * (v + 1) >= rate * 2^32, modulo 2^32.
//
// A kernel hashes each key once and shares it among many elements, so an element costs only two multiply-adds
// and a comparison. A random row key makes v uniform over the odd numbers, which v * (v + 1) maps one to one
// onto the even numbers. Without that second step, linear relations among the keys would show in the mask.
class DropoutMask {
 public:
  TIGON_INLINE explicit DropoutMask(float rate) : threshold_(static_cast<uint32_t>(rate * 0x1p24F) << 8) {}

  static TIGON_INLINE uint32_t row_key(int32_t seed, int64_t row) {
    return hash_bits(hash_bits(seed) + hash_bits(static_cast<uint32_t>(row))) | 1;
  }
  static TIGON_INLINE uint32_t column_key(int64_t col) {
    const uint32_t bits = static_cast<uint32_t>(col) * 0x9e3779b9U;
    return (bits ^ (bits >> 16)) | 1;
  }

  // Takes an element's two keys, in either order.
  TIGON_INLINE bool keeps(uint32_t key, uint32_t other_key) const {
    const uint32_t product = key * other_key;
    return product * product + product >= threshold_;
  }

 private:
  uint32_t threshold_;
};

}  // namespace tigon
