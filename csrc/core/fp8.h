// The two FP8 formats, and how a scale follows from an amax, which is the largest magnitude among the values
// that share the scale.
//
// Scales are powers of two, so scaling causes no rounding, and an FP8 value times its scale is exactly a bf16
// value.
#pragma once

#include "core/arithmetic.h"

namespace tigon {

enum class Fp8 { e4m3, e5m2 };

TIGON_INLINE constexpr int mantissa_bits(Fp8 format) { return format == Fp8::e4m3 ? 3 : 2; }
TIGON_INLINE constexpr int exponent_bias(Fp8 format) { return format == Fp8::e4m3 ? 7 : 15; }
// The format's largest value is 1.75 times two to this power.
TIGON_INLINE constexpr int max_exponent(Fp8 format) { return format == Fp8::e4m3 ? 8 : 15; }

TIGON_INLINE float power_of_two(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

// Returns |value|. NaN counts as infinite, so that no maximum drops it.
TIGON_INLINE float magnitude_for_amax(float value) {
  return bit_cast<float>(smaller(bit_cast<uint32_t>(value) & 0x7fffffffU, 0x7f800000U));
}

// Sets amax to max(amax, |value|). That is one instruction on a GPU, where the result may be NaN until it
// goes through magnitude_for_amax.
TIGON_INLINE void update_amax(float& amax, float value) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(value)));
#else
  amax = larger(amax, magnitude_for_amax(value));
#endif
}

// Returns the exponent of the smallest scale that brings the amax within the format's range. The lower limit
// keeps the scale's inverse finite when all values are zero.
TIGON_INLINE int scale_exponent(float amax, Fp8 format = Fp8::e4m3) {
  const int exponent = static_cast<int>((bit_cast<uint32_t>(amax) + 0x1fffffU) >> 23) - 127;
  return larger(smaller(exponent, 128) - max_exponent(format), -100);
}

// The cast to FP8 saturates, so it is the scale that propagates an infinity or a NaN.
TIGON_INLINE float scale_of(float amax, Fp8 format = Fp8::e4m3) {
  return amax < INFINITY ? power_of_two(scale_exponent(amax, format)) : NAN;
}

// Casts a value to FP8 and returns its byte. It rounds to nearest, with ties to even.
template <Fp8 kFormat>
TIGON_INLINE uint32_t encode(float value) {
  constexpr int kDroppedBits = 23 - mantissa_bits(kFormat);
  constexpr int kBias = exponent_bias(kFormat);
  if (std::isnan(value)) return 0x7fU;
  const uint32_t sign = bit_cast<uint32_t>(value) >> 24 & 0x80U;
  const float magnitude = smaller(std::fabs(value), 1.75F * power_of_two(max_exponent(kFormat)));
  if (magnitude < power_of_two(1 - kBias)) {
    // The sum's last bit is worth the smallest subnormal, so the addition does the rounding.
    const float rounding_bias = power_of_two(1 - kBias + kDroppedBits);
    return sign | (bit_cast<uint32_t>(magnitude + rounding_bias) - bit_cast<uint32_t>(rounding_bias));
  }
  const uint32_t bits = bit_cast<uint32_t>(magnitude) - ((127U - kBias) << 23);
  return sign | (bits + (1U << (kDroppedBits - 1)) - 1 + (bits >> kDroppedBits & 1U)) >> kDroppedBits;
}

// Casts four values to FP8, and packs their bytes into one word in memory order.
template <Fp8 kFormat>
TIGON_INLINE uint32_t encode(float a, float b, float c, float d) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t low;
  uint16_t high;
  if constexpr (kFormat == Fp8::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b), "f"(a));
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d), "f"(c));
  }
  uint32_t word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
#else
  return encode<kFormat>(a) | encode<kFormat>(b) << 8 | encode<kFormat>(c) << 16 | encode<kFormat>(d) << 24;
#endif
}

// Returns the value of an FP8 byte, which must encode a finite number.
TIGON_INLINE float decode(uint32_t byte, Fp8 format) {
  const uint32_t bits = byte & 0x7fU;
  const int mantissa = mantissa_bits(format);
  const float magnitude =
      bits >> mantissa == 0
          ? static_cast<float>(bits) * power_of_two(1 - exponent_bias(format) - mantissa)
          : bit_cast<float>((bits << (23 - mantissa)) + ((127U - exponent_bias(format)) << 23));
  return (byte & 0x80U) != 0 ? -magnitude : magnitude;
}

}  // namespace tigon
