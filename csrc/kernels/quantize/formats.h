#pragma once

#include "core/arithmetic.h"

namespace tigon {

// In each format, a `Word` packs eight consecutive quantised values. `level` maps a quantised value to [-1,
// 1], and `nearest` maps back.
struct Int8Format {
  using Word = uint64_t;
  static constexpr int bits = 8;

  static TIGON_INLINE float level(uint32_t q) { return static_cast<int8_t>(q) * (1.0F / 127); }
  static TIGON_INLINE uint32_t nearest(float normalized) {
    return static_cast<uint8_t>(static_cast<int>(std::nearbyint(127 * normalized)));
  }
};

struct Nf4Format {
  using Word = uint32_t;
  static constexpr int bits = 4;

  static TIGON_INLINE float level(uint32_t q) {
    static constexpr float kLevels[] = {
        -1.0F,      -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
        0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1.0F};
    return kLevels[q & 15U];
  }
  static TIGON_INLINE uint32_t nearest(float normalized) {
    uint32_t q = 0;
    TIGON_UNROLL
    for (uint32_t below = 0; below < 15; ++below)
      q += 2 * normalized > level(below) + level(below + 1) ? 1 : 0;
    return q;
  }
};

}  // namespace tigon
