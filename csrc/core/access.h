// Vectorized loads and stores of a Matrix: N adjacent elements at a time, converted to and from fp32.
//
// Each kernel is compiled for a few Access types rather than for every mix of dtypes. One assumes that all
// operands are aligned bf16 (the tuned case), and the others dispatch on the dtype at run time.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "core/matrix.h"

namespace tigon {

template <int N>
struct Floats {
  float values[N];
  TIGON_INLINE float& operator[](int i) { return values[i]; }
  TIGON_INLINE float operator[](int i) const { return values[i]; }
};

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
};

// Stores to global memory in 16-byte vectors. This uses PTX because nvcc splits a plain store into 4-byte
// words when it derives the address from that of another store.
template <class Values>
TIGON_INLINE void store_vectorized(void* address, const Values& values) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Values) % sizeof(uint4) == 0) {
    TIGON_UNROLL
    for (size_t i = 0; i < sizeof(Values) / sizeof(uint4); ++i) {
      const uint4 words = reinterpret_cast<const uint4*>(&values)[i];
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(static_cast<uint4*>(address) + i),
                   "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                   : "memory");
    }
    return;
  }
#endif
  *static_cast<Values*>(address) = values;
}

struct AnyType {};

template <class T, int N>
struct Access {
  static constexpr int width = N;
  static constexpr bool uses_bf16x2 = std::is_same_v<T, BFloat16> && N % 2 == 0;

  static TIGON_INLINE Floats<N> load(const Matrix& matrix, int64_t row, int64_t col) {
    Floats<N> result;
    if constexpr (uses_bf16x2) {
      const auto pairs = *reinterpret_cast<const Pack<uint32_t, N / 2>*>(matrix.at<T>(row, col));
      TIGON_UNROLL
      for (int i = 0; i < N; i += 2) {
        result[i] = bit_cast<float>(pairs.values[i / 2] << 16);
        result[i + 1] = bit_cast<float>(pairs.values[i / 2] & 0xffff0000U);
      }
    } else {
      const auto pack = *reinterpret_cast<const Pack<T, N>*>(matrix.at<T>(row, col));
      TIGON_UNROLL
      for (int i = 0; i < N; ++i) result[i] = widen(pack.values[i]);
    }
    return result;
  }

  static TIGON_INLINE void store(const Matrix& matrix, int64_t row, int64_t col, const Floats<N>& floats) {
    if constexpr (uses_bf16x2) {
      Pack<uint32_t, N / 2> pairs;
      TIGON_UNROLL
      for (int i = 0; i < N; i += 2) pairs.values[i / 2] = narrow_pair(floats[i], floats[i + 1]);
      store_vectorized(matrix.at<T>(row, col), pairs);
    } else {
      Pack<T, N> pack;
      TIGON_UNROLL
      for (int i = 0; i < N; ++i) pack.values[i] = narrow<T>(floats[i]);
      store_vectorized(matrix.at<T>(row, col), pack);
    }
  }

  // Returns the value that `load` would read back after `store`.
  static TIGON_INLINE float rounded(const Matrix& /*matrix*/, float value) { return widen(narrow<T>(value)); }
};

template <int N>
struct Access<AnyType, N> {
  static constexpr int width = N;

  static TIGON_INLINE Floats<N> load(const Matrix& matrix, int64_t row, int64_t col) {
    if (matrix.dtype == DType::f32) return Access<float, N>::load(matrix, row, col);
    if (matrix.dtype == DType::bf16) return Access<BFloat16, N>::load(matrix, row, col);
    return Access<Half, N>::load(matrix, row, col);
  }

  static TIGON_INLINE void store(const Matrix& matrix, int64_t row, int64_t col, const Floats<N>& floats) {
    if (matrix.dtype == DType::f32) return Access<float, N>::store(matrix, row, col, floats);
    if (matrix.dtype == DType::bf16) return Access<BFloat16, N>::store(matrix, row, col, floats);
    return Access<Half, N>::store(matrix, row, col, floats);
  }

  static TIGON_INLINE float rounded(const Matrix& matrix, float value) {
    return round_to(matrix.dtype, value);
  }
};

using TunedAccess = Access<BFloat16, 8>;
using AlignedAccess = Access<AnyType, 8>;
using RaggedAccess = Access<AnyType, 1>;

TIGON_INLINE float element(const Matrix& matrix, int64_t row, int64_t col) {
  return RaggedAccess::load(matrix, row, col)[0];
}

TIGON_INLINE void set_element(const Matrix& matrix, int64_t row, int64_t col, float value) {
  RaggedAccess::store(matrix, row, col, {{value}});
}

inline bool all_bf16(std::initializer_list<Matrix> operands) {
  bool all = true;
  for (const Matrix& operand : operands) all = all && (!operand.present() || operand.dtype == DType::bf16);
  return all;
}

inline bool all_aligned(std::initializer_list<Matrix> operands, int width) {
  bool all = true;
  for (const Matrix& operand : operands)
    all = all && operand.rows_aligned(width) && operand.cols % width == 0;
  return all;
}

// Calls `body` with the fastest Access that suits all the operands.
template <class Body>
void with_access(std::initializer_list<Matrix> operands, const Body& body) {
  if (!all_aligned(operands, 8)) return body(RaggedAccess{});
  if (!all_bf16(operands)) return body(AlignedAccess{});
  return body(TunedAccess{});
}

}  // namespace tigon
