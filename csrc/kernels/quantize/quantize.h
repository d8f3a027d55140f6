// Frozen weights in 8 or 4 bits. Each block of neighbours in a row shares a bf16 scale: its largest size.
//   8 bits: value = scale * code / 127
//   4 bits: value = scale * NF4's level for that code (Dettmers et al., QLoRA); the low half of a byte first
// All the codes of a matrix come first, then all its scales.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int64_t kQuantizedBlock = 64;

constexpr int64_t quantized_block_bytes(int64_t bits) {
  return kQuantizedBlock * bits / 8 + sizeof(BFloat16);
}

// Each value takes its nearest code. A block with NaN or infinity comes back without a finite value.
struct Quantize {
  Matrix values;  // [R, C], with C in whole blocks and rows that start on 16 bytes
  void* packed;   // on 16 bytes
  int64_t bits;
};
TIGON_KERNEL(Quantize);

struct Dequantize {
  Matrix values;
  const void* packed;
  int64_t bits;
};
TIGON_KERNEL(Dequantize);

}  // namespace tigon
