// The two 8-bit formats, and how a scale follows from a peak: the largest size among the values that share
// it.
//
// Scales are powers of two, so scaling rounds nothing, and a code times its scale is exactly a bf16 value.
#pragma once

#include "core/arithmetic.h"

namespace tigon {

enum class Fp8 { e4m3, e5m2 };

TIGON_INLINE constexpr int fraction_bits(Fp8 format) { return format == Fp8::e4m3 ? 3 : 2; }
TIGON_INLINE constexpr int exponent_bias(Fp8 format) { return format == Fp8::e4m3 ? 7 : 15; }
// The largest value is 1.75 times this power of two.
TIGON_INLINE constexpr int top_exponent(Fp8 format) { return format == Fp8::e4m3 ? 8 : 15; }

TIGON_INLINE float power_of_two(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

// NaN counts as infinite, so that no maximum drops it.
TIGON_INLINE float size_for_peak(float value) {
  return bit_cast<float>(smaller(bit_cast<uint32_t>(value) & 0x7fffffffU, 0x7f800000U));
}

// One instruction on a GPU, where the result may be NaN until it goes through size_for_peak.
TIGON_INLINE void raise_peak(float& peak, float value) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(value)));
#else
  peak = larger(peak, size_for_peak(value));
#endif
}

// Of the least scale that fits the peak. The floor keeps the inverse finite where all values are zero.
TIGON_INLINE int scale_exponent(float peak, Fp8 format = Fp8::e4m3) {
  const int exponent = static_cast<int>((bit_cast<uint32_t>(peak) + 0x1fffffU) >> 23) - 127;
  return larger(smaller(exponent, 128) - top_exponent(format), -100);
}

// Codes saturate, so it is the scale that passes on an infinity or a NaN.
TIGON_INLINE float scale_of(float peak, Fp8 format = Fp8::e4m3) {
  return peak < INFINITY ? power_of_two(scale_exponent(peak, format)) : NAN;
}

// To nearest, ties to even.
template <Fp8 kFormat>
TIGON_INLINE uint32_t encode(float value) {
  constexpr int kDropped = 23 - fraction_bits(kFormat);
  constexpr int kBias = exponent_bias(kFormat);
  if (std::isnan(value)) return 0x7fU;
  const uint32_t sign = bit_cast<uint32_t>(value) >> 24 & 0x80U;
  const float size = smaller(std::fabs(value), 1.75F * power_of_two(top_exponent(kFormat)));
  if (size < power_of_two(1 - kBias)) {
    // The sum's last bit is worth the least subnormal, so the addition does the rounding.
    const float carrier = power_of_two(1 - kBias + kDropped);
    return sign | (bit_cast<uint32_t>(size + carrier) - bit_cast<uint32_t>(carrier));
  }
  const uint32_t bits = bit_cast<uint32_t>(size) - ((127U - kBias) << 23);
  return sign | (bits + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1U)) >> kDropped;
}

// Four codes in one word, in memory's order.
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

// Of a finite value's code.
TIGON_INLINE float decode(uint32_t code, Fp8 format) {
  const uint32_t bits = code & 0x7fU;
  const int fraction = fraction_bits(format);
  const float size =
      bits >> fraction == 0
          ? static_cast<float>(bits) * power_of_two(1 - exponent_bias(format) - fraction)
          : bit_cast<float>((bits << (23 - fraction)) + ((127U - exponent_bias(format)) << 23));
  return (code & 0x80U) != 0 ? -size : size;
}

}  // namespace tigon
