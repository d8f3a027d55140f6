// Gathers rows with cp.async, because Hopper's TMA cannot. Each of the four producer warps loads 16 rows of a
// box, with eight lanes for each row.
#pragma once

#include "core/sm90.cuh"

namespace tigon::sm90 {

class GatheredRows {
 public:
  // Loads this lane's share of the indices of two boxes, which start `spacing` rows apart. Rows from `end` on
  // get a negative index, which loads zeros.
  static __device__ int fetch(const int32_t* rows, int first, int spacing, int end) {
    const int lane = WarpTeam::lane();
    const int row =
        first + lane / kWarpRows * spacing + threadIdx.x / kWarpSize * kWarpRows + lane % kWarpRows;
    return row < end ? __ldg(rows + row) : -1;
  }

  // Distributes the indices of box 0 or box 1 to the lanes that copy those rows.
  __device__ GatheredRows(int fetched, int box) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      rows_[i] = __shfl_sync(kAllLanes, fetched, box * kWarpRows + i * kPassRows + WarpTeam::lane() / 8);
  }

  // Starts copying 64 columns.
  __device__ __forceinline__ void load(char* box, const Matrix& source, int first_col) const {
    const int vector = threadIdx.x % 8;
    const int col = first_col + vector * 8;
    const bool inside = col < static_cast<int>(source.cols);
    const char* start = static_cast<const char*>(source.data) + (inside ? col * 2 : 0);
    const auto row_bytes = static_cast<uint32_t>(source.stride * 2);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = threadIdx.x / kWarpSize * kWarpRows + i * kPassRows + WarpTeam::lane() / 8;
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(swizzled(box, row, vector * 16))),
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
