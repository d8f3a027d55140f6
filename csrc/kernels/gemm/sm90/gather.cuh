// Gathers rows with cp.async, because Hopper's TMA cannot. Eight lanes copy the 128 bytes of a box's row, so
// each pass of the producer warpgroup covers 16 rows.
//
// The producer has to issue a stage faster than the tensor cores use one, and cp.async reads its registers
// late. An address register that is reused at once stalls the warp until then, so each pass has its own.
#pragma once

#include "core/sm90.cuh"

namespace tigon::sm90 {

constexpr int kRowLanes = kBoxRowBytes / 16;
constexpr int kPassRows = kWarpgroup / kRowLanes;
constexpr int kBoxPasses = kBoxCols / kPassRows;

// Loads the index for one of the passes over two boxes, whose first rows are `spacing` apart. Each of a row's
// lanes loads that of another pass. Rows from `end` on get a negative index, which gives zeros.
inline __device__ int load_row_index(const int32_t* rows, int first, int spacing, int end) {
  const int pass = threadIdx.x % kRowLanes;
  const int row =
      first + pass / kBoxPasses * spacing + pass % kBoxPasses * kPassRows + threadIdx.x / kRowLanes;
  return row < end ? __ldg(rows + row) : -1;
}

// One thread's rows in kBoxes boxes, from some column on.
template <int kBoxes>
class GatheredRows {
 public:
  // `index` comes from `load_row_index`, whose boxes from `first_box` on are taken.
  __device__ __forceinline__ GatheredRows(const Matrix& source, int col, int index, int first_box = 0) {
    col += threadIdx.x % kRowLanes * 8;
    remaining_cols_ = static_cast<int>(source.cols) - col;
    const auto start = reinterpret_cast<uint64_t>(source.data) + col * int64_t{2};
    const auto row_bytes = static_cast<uint32_t>(source.stride * 2);
    valid_ = __ballot_sync(kAllLanes, index >= 0) >>
             (WarpTeam::lane() / kRowLanes * kRowLanes + first_box * kBoxPasses);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t row = __shfl_sync(kAllLanes, max(index, 0), first_box * kBoxPasses + pass, kRowLanes);
      asm volatile("mad.wide.u32 %0, %1, %2, %3;"
                   : "=l"(addresses_[pass])
                   : "r"(row), "r"(row_bytes), "l"(start));
    }
  }

  // Moves on by the width of a box. With a constant step, ptxas would keep the addresses in unaligned
  // registers, and move each into the same pair for its copy.
  __device__ __forceinline__ void advance() {
    remaining_cols_ -= kBoxCols;
    const uint32_t step = remaining_cols_ > 0 ? kBoxRowBytes : 0;
#pragma unroll
    for (uint64_t& address : addresses_) address += step;
  }

  // Starts copying the rows of box `from`, and the columns that lie `col` further on, into `box`.
  __device__ __forceinline__ void load(char* box, int from, int col = 0) const {
    const uint32_t valid = col < remaining_cols_ ? valid_ : 0;
    const uint32_t target = cute::cast_smem_ptr_to_uint(box) + offset_in_box();
#pragma unroll
    for (int i = 0; i < kBoxPasses; ++i) {
      const int pass = from * kBoxPasses + i;
      asm volatile(
          "{ .reg .pred zeros; setp.eq.u32 zeros, %2, 0;\n"
          "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros; }" ::"r"(target +
                                                                              i * kPassRows * kBoxRowBytes),
          "l"(addresses_[pass] + col * 2), "r"(valid & 1U << pass));
    }
  }

 private:
  static constexpr int kPasses = kBoxes * kBoxPasses;

  static __device__ uint32_t offset_in_box() {
    const uint32_t row = threadIdx.x / kRowLanes;
    return row * kBoxRowBytes + (threadIdx.x ^ row) % kRowLanes * 16;
  }

  uint64_t addresses_[kPasses];
  uint32_t valid_;  // a bit for each pass
  int remaining_cols_;
};

}  // namespace tigon::sm90
