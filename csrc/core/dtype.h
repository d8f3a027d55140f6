// The three floating-point formats. All arithmetic is fp32; narrowing rounds to nearest, ties to even.
#pragma once

#include "core/arithmetic.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace tigon {

enum class DType : int32_t { f32, bf16, f16 };

TIGON_INLINE constexpr int64_t size_of(DType dtype) { return dtype == DType::f32 ? 4 : 2; }

constexpr const char* name_of(DType dtype) {
  if (dtype == DType::f32) return "float32";
  return dtype == DType::bf16 ? "bfloat16" : "float16";
}

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

TIGON_INLINE float widen(float value) { return value; }
TIGON_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
TIGON_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t magnitude = value.bits & 0x7fffU;
  const float result = magnitude >= 0x7c00U ? bit_cast<float>(0x7f800000U | (magnitude << 13))
                                            : bit_cast<float>(magnitude << 13) * 0x1p112F;
  return (value.bits & 0x8000U) != 0 ? -result : result;
#endif
}

template <class T>
TIGON_INLINE T narrow(float value);

template <>
TIGON_INLINE float narrow<float>(float value) {
  return value;
}

template <>
TIGON_INLINE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const auto bits = bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>(std::isnan(value) ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16)};
#endif
}

template <>
TIGON_INLINE Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const float magnitude = std::fabs(value);
  uint32_t bits = 0x7e00U;
  if (magnitude >= 65520.0F) {
    bits = 0x7c00U;
  } else if (magnitude >= 0x1p-14F) {
    const auto wide = bit_cast<uint32_t>(magnitude);
    bits = (wide + 0xfffU + ((wide >> 13) & 1U) - (112U << 23)) >> 13;
  } else if (!std::isnan(magnitude)) {
    bits = static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  }
  return {static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000U : 0U))};
#endif
}

// Rounds two values to bf16 and packs them in one word, with `low` first in memory. This is one instruction
// on the GPU.
TIGON_INLINE uint32_t narrow_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
#else
  return narrow<BFloat16>(low).bits | (uint32_t{narrow<BFloat16>(high).bits} << 16);
#endif
}

TIGON_INLINE float round_to(DType dtype, float value) {
  if (dtype == DType::f32) return value;
  return dtype == DType::bf16 ? widen(narrow<BFloat16>(value)) : widen(narrow<Half>(value));
}

}  // namespace tigon
