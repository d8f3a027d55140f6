// How the sm80 GEMMs move an operand: by cp.async into a stage in shared memory, and by ldmatrix from there.
// A stage keeps the operand's layout in memory, with K last or first. Its 16-byte vectors are swizzled, since
// 99 KiB has no room for padding.
#pragma once

#include "core/access.h"
#include "core/sm80.cuh"

namespace tigon::sm80 {

constexpr int kThreads = 256;
constexpr int kTileK = 32;     // the depth of a stage
constexpr int kWarpTile = 64;  // each side of a warp's part of a tile
constexpr int kAtom = 16;      // each side of what one ldmatrix loads
constexpr int kAtoms = kWarpTile / kAtom;
constexpr int kVector = 8;
constexpr int kVectorBytes = 16;
constexpr int kElementBytes = 2;
constexpr int kNoRow = -1;  // reads as zeros

// threadIdx.x, for code outside the main loop. The compiler would otherwise work out all that depends on it
// once, and hold the results in registers that the main loop needs.
inline __device__ unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// A stage of an operand whose other side, M or N, is kExtent long.
template <int kExtent, bool kKLast>
struct StageLayout {
  static constexpr int kBytes = kExtent * kTileK * kElementBytes;
  static constexpr int kRowBytes = (kKLast ? kTileK : kExtent) * kElementBytes;

  // The same vector of eight neighbouring rows falls in eight different groups of banks.
  static __device__ uint32_t offset(unsigned row, unsigned vector) {
    return row * kRowBytes + (vector ^ (kKLast ? row / 2 % 4 : row % 8)) * kVectorBytes;
  }
};

// Loads a warp's fragments. mma wants A's quarters in the order of M first, and B's in the order of K first.
template <int kExtent, bool kKLast, bool kIsA>
class FragmentReader {
  using Layout = StageLayout<kExtent, kKLast>;

 public:
  __device__ explicit FragmentReader(int first) {
    const unsigned lane = WarpTeam::lane();
    const unsigned i = first + (kIsA ? lane / 8 % 2 : lane / 16) * 8;
    const unsigned k = (kIsA ? lane / 16 : lane / 8 % 2) * 8;
    offset_ = kKLast ? Layout::offset(i + lane % 8, k / kVector) : Layout::offset(k + lane % 8, i / kVector);
  }

  // `slice` counts atoms along K. Moving along a row changes only swizzled bits, and moving down changes
  // none.
  __device__ __forceinline__ void load(uint32_t* to, uint32_t stage, int atom, int slice) const {
    const uint32_t along = (kKLast ? slice : atom) * kAtom * kElementBytes;
    const uint32_t down = (kKLast ? atom : slice) * kAtom * Layout::kRowBytes;
    ldmatrix<!kKLast>(to, stage + (offset_ ^ along) + down);
  }

 private:
  uint32_t offset_;
};

// Copies an operand that is stored with K last. Each pass takes 64 rows, which may lie anywhere in the
// matrix.
template <int kExtent>
class KLastLoader {
  using Layout = StageLayout<kExtent, true>;
  static constexpr int kLanesPerRow = kTileK / kVector;
  static constexpr int kPassRows = kThreads / kLanesPerRow;

 public:
  static constexpr int kPasses = kExtent / kPassRows;
  using Rows = Pack<int, kPasses>;

  // source_row(row) is the row of the matrix that goes to a row of the stage, or kNoRow.
  template <class SourceRow>
  static __device__ __forceinline__ Rows rows_from(const SourceRow& source_row) {
    const int first = fresh_thread() / kLanesPerRow;
    Rows rows;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows.values[pass] = source_row(first + pass * kPassRows);
    return rows;
  }

  __device__ __forceinline__ void open(const Matrix& matrix, const Rows& rows) {
    const int col = fresh_thread() % kLanesPerRow * kVector;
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

// What the loaders of operands that are stored with K first share. A thread copies from one row of a stage,
// and each pass takes 64 columns.
template <int kExtent>
class KFirstColumns {
  using Layout = StageLayout<kExtent, false>;

 public:
  static constexpr int kLanesPerRow = kThreads / kTileK;
  static constexpr int kPassCols = kLanesPerRow * kVector;
  static constexpr int kPasses = kExtent / kPassCols;

 protected:
  __device__ __forceinline__ void open_columns(const Matrix& matrix, int first_col) {
    const int col = first_col + fresh_thread() % kLanesPerRow * kVector;
    from_ = matrix.at<char>(0, col * kElementBytes);
    stride_ = static_cast<int>(matrix.stride) * kElementBytes;
    cols_left_ = static_cast<int>(matrix.cols) - col;
  }

  __device__ __forceinline__ void copy_row(uint32_t stage, int pass, int row, bool real) const {
    const uint32_t offset = Layout::offset(threadIdx.x / kLanesPerRow, threadIdx.x % kLanesPerRow);
    const int bytes = pass * kPassCols * kElementBytes;
    cp_async(stage + offset + bytes, from_ + int64_t{row} * stride_ + bytes,
             real && pass * kPassCols < cols_left_);
  }

 private:
  const char* from_;
  int stride_;
  int cols_left_;
};

// Copies rows [k, k_end) in order.
template <int kExtent>
class KFirstLoader : public KFirstColumns<kExtent> {
 public:
  __device__ __forceinline__ void open(const Matrix& matrix, int col, int k, int k_end) {
    this->open_columns(matrix, col);
    row_ = k + fresh_thread() / this->kLanesPerRow;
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

// What an optional index gives for `row`.
inline __device__ int source_row(const int32_t* index, int row, int end) {
  if (row >= end) return kNoRow;
  return index != nullptr ? __ldg(index + row) : row;
}

// Copies the rows that an index names. A load of the index would wait behind the copies that are in flight,
// so it is read for kDepth rows at once, well ahead. The lanes that share a row hold it for different stages.
template <int kExtent>
class KFirstGatherLoader : public KFirstColumns<kExtent> {
  static constexpr int kLanes = KFirstColumns<kExtent>::kLanesPerRow;
  static constexpr int kHeld = 3;

 public:
  static constexpr int kDepth = kHeld * kLanes * kTileK;

  // Reads the index for the next `open`.
  __device__ __forceinline__ void look_ahead(const int32_t* index, int k, int k_end) {
    const unsigned thread = fresh_thread();
    const int first = k + thread % kLanes * kTileK + thread / kLanes;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) ahead_[i] = source_row(index, first + i * kLanes * kTileK, k_end);
  }

  __device__ __forceinline__ void open(const Matrix& matrix, int col) {
    this->open_columns(matrix, col);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = ahead_[i];
    step_ = 0;
    advance();
  }

  __device__ __forceinline__ void copy(uint32_t stage, int pass) const {
    this->copy_row(stage, pass, row_, row_ >= 0);
  }

  __device__ __forceinline__ void advance() {
    int held = held_[0];
#pragma unroll
    for (int i = 1; i < kHeld; ++i) held = step_ >= i * kLanes ? held_[i] : held;
    row_ = __shfl_sync(kAllLanes, held, step_++, kLanes);
  }

 private:
  int ahead_[kHeld];
  int held_[kHeld];
  int step_;
  int row_;
};

}  // namespace tigon::sm80
