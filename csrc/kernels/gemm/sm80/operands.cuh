// Operand loads for the sm80 GEMMs: cp.async from global memory into a stage in shared memory, and ldmatrix
// from there into registers. A stage keeps the operand's layout, which is K-major or MN-major. Its 16-byte
// vectors are swizzled, because padding would not fit in 99 KiB.
#pragma once

#include "core/access.h"
#include "core/sm80.cuh"

namespace tigon::sm80 {

constexpr int kThreads = 256;
constexpr int kTileK = 32;     // the K extent of a stage
constexpr int kWarpTile = 64;  // the M and N extent of a warp's tile
constexpr int kAtom = 16;      // the height and width of what one ldmatrix loads
constexpr int kAtoms = kWarpTile / kAtom;
constexpr int kVector = 8;
constexpr int kVectorBytes = 16;
constexpr int kElementBytes = 2;
constexpr int kNoRow = -1;  // a row index that loads zeros

// Returns threadIdx.x in a form that the compiler cannot hoist, for code outside the main loop. It would
// otherwise compute everything that depends on it once, and hold the results in registers that the main loop
// needs.
inline __device__ unsigned opaque_thread_idx() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The layout of one stage of an operand whose M or N extent is kExtent.
template <int kExtent, bool kKMajor>
struct StageLayout {
  static constexpr int kBytes = kExtent * kTileK * kElementBytes;
  static constexpr int kRowBytes = (kKMajor ? kTileK : kExtent) * kElementBytes;

  // The swizzle puts the same vector of eight adjacent rows in eight different groups of banks.
  static __device__ uint32_t offset(unsigned row, unsigned vector) {
    return row * kRowBytes + (vector ^ (kKMajor ? row / 2 % 4 : row % 8)) * kVectorBytes;
  }
};

// Loads a warp's fragments. mma expects A's four 8 x 8 matrices ordered along M first, and B's along K first.
template <int kExtent, bool kKMajor, bool kIsA>
class FragmentReader {
  using Layout = StageLayout<kExtent, kKMajor>;

 public:
  __device__ explicit FragmentReader(int first) {
    const unsigned lane = WarpTeam::lane();
    const unsigned i = first + (kIsA ? lane / 8 % 2 : lane / 16) * 8;
    const unsigned k = (kIsA ? lane / 16 : lane / 8 % 2) * 8;
    offset_ = kKMajor ? Layout::offset(i + lane % 8, k / kVector) : Layout::offset(k + lane % 8, i / kVector);
  }

  // `slice` counts atoms along K. Moving along a row changes only the address bits that are swizzled, and
  // moving down the rows changes none of them.
  __device__ __forceinline__ void load(uint32_t* to, uint32_t stage, int atom, int slice) const {
    const uint32_t along = (kKMajor ? slice : atom) * kAtom * kElementBytes;
    const uint32_t down = (kKMajor ? atom : slice) * kAtom * Layout::kRowBytes;
    ldmatrix<!kKMajor>(to, stage + (offset_ ^ along) + down);
  }

 private:
  uint32_t offset_;
};

// Copies a K-major operand. Each pass copies 64 rows, which may be gathered from anywhere in the matrix.
template <int kExtent>
class KMajorLoader {
  using Layout = StageLayout<kExtent, true>;
  static constexpr int kLanesPerRow = kTileK / kVector;
  static constexpr int kPassRows = kThreads / kLanesPerRow;

 public:
  static constexpr int kPasses = kExtent / kPassRows;
  using Rows = Pack<int, kPasses>;

  // source_row(row) returns the row of the matrix to copy into that row of the stage, or kNoRow.
  template <class SourceRow>
  static __device__ __forceinline__ Rows rows_from(const SourceRow& source_row) {
    const int first = opaque_thread_idx() / kLanesPerRow;
    Rows rows;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows.values[pass] = source_row(first + pass * kPassRows);
    return rows;
  }

  __device__ __forceinline__ void open(const Matrix& matrix, const Rows& rows) {
    const int col = opaque_thread_idx() % kLanesPerRow * kVector;
    from_ = matrix.at<char>(0, col * kElementBytes);
    stride_ = static_cast<int>(matrix.stride) * kElementBytes;
    k_left_ = static_cast<int>(matrix.cols) - col;
    rows_ = rows;
  }

  __device__ __forceinline__ void copy(uint32_t stage, int pass) const {
    const uint32_t offset = Layout::offset(threadIdx.x / kLanesPerRow, threadIdx.x % kLanesPerRow);
    const int row = rows_.values[pass];
    cp_async(stage + offset + pass * kPassRows * Layout::kRowBytes, from_ + int64_t{row} * stride_,
             row >= 0 && k_left_ > 0);
  }

  __device__ __forceinline__ void advance() {
    from_ += kTileK * kElementBytes;
    k_left_ -= kTileK;
  }

 private:
  const char* from_;
  int stride_;
  int k_left_;
  Rows rows_;
};

// The base of the loaders for MN-major operands. Each thread copies from one row of a stage, and each pass
// copies 64 columns.
template <int kExtent>
class MnMajorLoaderBase {
  using Layout = StageLayout<kExtent, false>;

 public:
  static constexpr int kLanesPerRow = kThreads / kTileK;
  static constexpr int kPassCols = kLanesPerRow * kVector;
  static constexpr int kPasses = kExtent / kPassCols;

 protected:
  __device__ __forceinline__ void open_columns(const Matrix& matrix, int first_col) {
    const int col = first_col + opaque_thread_idx() % kLanesPerRow * kVector;
    from_ = matrix.at<char>(0, col * kElementBytes);
    stride_ = static_cast<int>(matrix.stride) * kElementBytes;
    cols_left_ = static_cast<int>(matrix.cols) - col;
  }

  __device__ __forceinline__ void copy_row(uint32_t stage, int pass, int row, bool valid) const {
    const uint32_t offset = Layout::offset(threadIdx.x / kLanesPerRow, threadIdx.x % kLanesPerRow);
    const int bytes = pass * kPassCols * kElementBytes;
    cp_async(stage + offset + bytes, from_ + int64_t{row} * stride_ + bytes,
             valid && pass * kPassCols < cols_left_);
  }

 private:
  const char* from_;
  int stride_;
  int cols_left_;
};

// Copies rows [k, k_end) of an MN-major operand in order.
template <int kExtent>
class MnMajorLoader : public MnMajorLoaderBase<kExtent> {
 public:
  __device__ __forceinline__ void open(const Matrix& matrix, int col, int k, int k_end) {
    this->open_columns(matrix, col);
    row_ = k + opaque_thread_idx() / this->kLanesPerRow;
    end_ = k_end;
  }
  __device__ __forceinline__ void copy(uint32_t stage, int pass) const {
    this->copy_row(stage, pass, row_, row_ < end_);
  }
  __device__ __forceinline__ void advance() { row_ += kTileK; }

 private:
  int row_;
  int end_;
};

// Maps `row` through the gather index, if there is one. Rows from `end` on map to kNoRow.
inline __device__ int source_row(const int32_t* index, int row, int end) {
  if (row >= end) return kNoRow;
  return index != nullptr ? __ldg(index + row) : row;
}

// Gathers rows of an MN-major operand. A load of the index would queue behind the copies in flight, so the
// indices of kSegmentK rows are read at once, well ahead. The lanes that copy one row of a stage hold its
// indices for different stages.
template <int kExtent>
class MnMajorGatherLoader : public MnMajorLoaderBase<kExtent> {
  static constexpr int kLanes = MnMajorLoaderBase<kExtent>::kLanesPerRow;
  static constexpr int kIndicesPerLane = 3;

 public:
  static constexpr int kSegmentK = kIndicesPerLane * kLanes * kTileK;

  // Reads the indices that the next `open` will use.
  __device__ __forceinline__ void prefetch_indices(const int32_t* index, int k, int k_end) {
    const unsigned thread = opaque_thread_idx();
    const int first = k + thread % kLanes * kTileK + thread / kLanes;
#pragma unroll
    for (int i = 0; i < kIndicesPerLane; ++i)
      prefetched_[i] = source_row(index, first + i * kLanes * kTileK, k_end);
  }

  __device__ __forceinline__ void open(const Matrix& matrix, int col) {
    this->open_columns(matrix, col);
#pragma unroll
    for (int i = 0; i < kIndicesPerLane; ++i) indices_[i] = prefetched_[i];
    step_ = 0;
    advance();
  }

  __device__ __forceinline__ void copy(uint32_t stage, int pass) const {
    this->copy_row(stage, pass, row_, row_ >= 0);
  }

  __device__ __forceinline__ void advance() {
    int selected = indices_[0];
#pragma unroll
    for (int i = 1; i < kIndicesPerLane; ++i) selected = step_ >= i * kLanes ? indices_[i] : selected;
    row_ = __shfl_sync(kAllLanes, selected, step_++, kLanes);
  }

 private:
  int prefetched_[kIndicesPerLane];
  int indices_[kIndicesPerLane];
  int step_;
  int row_;
};

}  // namespace tigon::sm80
