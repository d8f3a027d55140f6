// Loads of rows by index, which Hopper's copy engine cannot do. Each of the producer's four warps brings 16
// rows of a box, and eight of its lanes bring one row.
#pragma once

#include "core/sm90.cuh"

namespace tigon::sm90 {

class GatheredRows {
 public:
  // A lane's share of the indices of two boxes, which start `spacing` rows apart. Rows from `end` on are
  // zeros.
  static __device__ int fetch(const int32_t* rows, int first, int spacing, int end) {
    const int lane = WarpTeam::lane();
    const int row =
        first + lane / kWarpRows * spacing + threadIdx.x / kWarpSize * kWarpRows + lane % kWarpRows;
    return row < end ? __ldg(rows + row) : -1;
  }

  // Those of box 0 or 1.
  __device__ GatheredRows(int fetched, int box) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      rows_[i] = __shfl_sync(kAllLanes, fetched, box * kWarpRows + i * kPassRows + WarpTeam::lane() / 8);
  }

  // Starts copying 64 columns.
  __device__ __forceinline__ void load(char* box, const Matrix& source, int first_col) const {
    const int piece = threadIdx.x % 8;
    const int col = first_col + piece * 8;
    const bool inside = col < static_cast<int>(source.cols);
    const char* start = static_cast<const char*>(source.data) + (inside ? col * 2 : 0);
    const auto row_bytes = static_cast<uint32_t>(source.stride * 2);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = threadIdx.x / kWarpSize * kWarpRows + i * kPassRows + WarpTeam::lane() / 8;
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(swizzled(box, row, piece * 16))),
                   "l"(start + uint64_t{row_bytes} * static_cast<uint32_t>(max(rows_[i], 0))),
                   "r"(inside && rows_[i] >= 0 ? 16 : 0));
    }
  }

 private:
  static constexpr int kPassRows = kWarpSize / 8;
  static constexpr int kPasses = kWarpRows / kPassRows;
  int rows_[kPasses];
};

}  // namespace tigon::sm90
