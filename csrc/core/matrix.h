#pragma once

#include "core/dtype.h"

namespace tigon {

// A non-owning view: element (r, c) is data[r * stride + c]. A vector is one row, a stride of 0 broadcasts a
// row, and the default value stands for an absent operand.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;

  TIGON_INLINE bool present() const { return data != nullptr; }

  template <class T>
  TIGON_INLINE T* at(int64_t row, int64_t col) const {
    return static_cast<T*>(data) + row * stride + col;
  }

  TIGON_INLINE Matrix block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    return {static_cast<char*>(data) + (row * stride + col) * size_of(dtype), dtype, height, width, stride};
  }

  // Returns whether every row is aligned for vectorized accesses of `width` elements.
  bool rows_aligned(int width) const {
    const int64_t bytes = smaller<int64_t>(16, width * size_of(dtype));
    return reinterpret_cast<uintptr_t>(data) % bytes == 0 && stride * size_of(dtype) % bytes == 0;
  }
};

}  // namespace tigon
