// Blockwise quantisation of frozen weights to 8 or 4 bits. Each block of consecutive values in a row shares a
// bf16 scale, which is the block's amax.
//   8 bits: value = scale * q / 127
//   4 bits: value = scale * NF4's level number q (Dettmers et al., QLoRA); a byte's low nibble comes first
// A packed matrix holds all its quantised values q first, and then all its scales.
#pragma once

#include "core/backend.h"
#include "core/matrix.h"

namespace tigon {

constexpr int64_t kQuantizedBlock = 64;

constexpr int64_t quantized_block_bytes(int64_t bits) {
  return kQuantizedBlock * bits / 8 + sizeof(BFloat16);
}

// Each value is rounded to the nearest level. A block that contains a NaN or an infinity dequantises to
// values of which none is finite.
struct Quantize {
  Matrix values;  // [R, C], with C in whole blocks and rows aligned to 16 bytes
  void* packed;   // aligned to 16 bytes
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
