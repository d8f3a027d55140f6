// Scalar arithmetic shared by the CPU and the GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TIGON_INLINE __host__ __device__ __forceinline__
#else
#define TIGON_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define TIGON_UNROLL _Pragma("unroll")
#else
#define TIGON_UNROLL
#endif

namespace tigon {

TIGON_INLINE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
TIGON_INLINE constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

template <class T>
TIGON_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
TIGON_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
TIGON_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Hashes 32 bits so that every output bit depends on every input bit.
TIGON_INLINE uint32_t hash_bits(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits ^ (bits >> 16);
}

// On the GPU, the functions below use approximate instructions. Those are accurate to a few ulps, and cheap
// enough that memory-bound kernels stay memory-bound.
TIGON_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  // Flushing results below 1e-38 to zero halves the instructions.
  x *= 1.44269504F;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp(x);
#endif
}

TIGON_INLINE float maximum(float a, float b) {
#ifdef __CUDA_ARCH__
  return fmaxf(a, b);
#else
  return larger(a, b);
#endif
}

TIGON_INLINE float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

TIGON_INLINE float sigmoid(float x) {
  float result = 1.0F + exponential(-x);
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
#else
  result = 1.0F / result;
#endif
  return result;
}

TIGON_INLINE float square_root(float x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::sqrt(x);
#endif
}

TIGON_INLINE float inverse_sqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1.0F / std::sqrt(x);
#endif
}

}  // namespace tigon
