#pragma once

#include <cuda.h>

#include "core/error.h"
#include "core/launch.cuh"
#include "core/matrix.h"

namespace tigon {

// The number of bytes in one row of a TMA box, which is the span of the 128-byte swizzle.
constexpr int kBoxRowBytes = 128;

// The driver's function is looked up at run time, so that the library loads on machines with no driver.
inline auto map_encoder() {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return encode;
}

// `sizes` and `box` are in elements, innermost dimension first. `strides` are those of the outer dimensions,
// in bytes.
template <size_t kRank = 3>
CUtensorMap encode_map(const void* data, CUtensorMapDataType type, std::array<uint64_t, kRank> sizes,
                       std::array<uint64_t, kRank - 1> strides, std::array<uint32_t, kRank> box,
                       CUtensorMapSwizzle swizzle) {
  std::array<uint32_t, kRank> element_strides;
  element_strides.fill(1);
  CUtensorMap map;
  const CUresult status =
      map_encoder()(&map, type, kRank, const_cast<void*>(data), sizes.data(), strides.data(), box.data(),
                    element_strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "The driver refused to map a ", sizes[1], " x ", sizes[0],
          " matrix (error ", status, ")");
  return map;
}

// Returns a TMA descriptor for `batches` matrices of this shape, which lie `batch_stride` elements apart.
// Coordinates are (column, row, batch). Loads past a matrix's edge give zeros, and stores there are dropped.
inline CUtensorMap batched_tensor_map(const Matrix& matrix, uint64_t batches, int64_t batch_stride,
                                      uint32_t box_rows) {
  const uint64_t bytes = size_of(matrix.dtype);
  const auto type =
      matrix.dtype == DType::f32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  return encode_map(matrix.data, type,
                    {static_cast<uint64_t>(matrix.cols), static_cast<uint64_t>(matrix.rows), batches},
                    {matrix.stride * bytes, batch_stride * bytes},
                    {static_cast<uint32_t>(kBoxRowBytes / bytes), box_rows, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
}

// Returns a TMA descriptor for a matrix whose rows are split evenly into `batches` matrices.
inline CUtensorMap tensor_map(const Matrix& matrix, int64_t batches, uint32_t box_rows) {
  const int64_t rows = matrix.rows / batches;
  return batched_tensor_map(matrix.block(0, 0, rows, matrix.cols), batches, rows * matrix.stride, box_rows);
}

}  // namespace tigon
