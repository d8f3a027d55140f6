// Tiles of one head in shared memory, and a warp's GEMMs on them in fragments of 16 x 16.
#pragma once

#include "core/error.h"
#include "kernels/attention/sm80/attention.h"
#include "kernels/attention/sm80/instructions.cuh"
#include "kernels/attention/tiled.cuh"

namespace tigon::sm80 {

constexpr int kFragment = 16;

template <class Body>
void with_sm80_head_dim(int64_t head_dim, const Body& body) {
  require(head_dim <= kMaxSm80HeadDim, "attention: the sm80 kernels take no head dimension of ", head_dim);
  with_padded_head_dim(head_dim, [&](auto padded_dim) {
    if constexpr (padded_dim <= kMaxSm80HeadDim) body(padded_dim);
  });
}

// A bf16 operand: the A of one MMA, or the B of two.
struct Fragment {
  uint32_t pairs[4];
};

// An fp32 result. A thread's value i is at (row(i), col(i)).
struct Accumulator {
  float values[8];

  static __device__ int row(int i) { return WarpTeam::lane() / 4 + i / 2 % 2 * 8; }
  static __device__ int col(int i) { return WarpTeam::lane() % 4 * 2 + i / 4 * 8 + i % 2; }

  // Returns the index of the value in the thread's row j and its column k, of two rows and four columns.
  static constexpr __device__ int index(int j, int k) { return k / 2 * 4 + 2 * j + k % 2; }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  // Rounds the values to bf16, in the layout of an A operand.
  __device__ Fragment rounded() const {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment.pairs[i] = narrow_pair(values[2 * i], values[2 * i + 1]);
    return fragment;
  }
};

// Calls body(m, n) for every fragment of a grid.
template <class T, int kM, int kN, class Body>
__device__ __forceinline__ void for_each_fragment(const T (&/*grid*/)[kM][kN], const Body& body) {
#pragma unroll
  for (int n = 0; n < kN; ++n) {
#pragma unroll
    for (int m = 0; m < kM; ++m) body(m, n);
  }
}

struct NoWork {
  __device__ void operator()(int /*index*/) const {}
};

// Computes acc += A x B over kK fragments, where a(m, k) and b(n, k) return the operands' fragments. Other
// work can be spread among the MMAs: interleaved(i) follows those of each of the kK * kN fragments of B.
template <int kK, int kM, int kN, class A, class B, class Work = NoWork>
__device__ __forceinline__ void warp_gemm(Accumulator (&acc)[kM][kN], const A& a, const B& b,
                                          const Work& interleaved = {}) {
  // Operands are loaded ahead of their use, because ptxas moves no load across a branch in `interleaved`.
  constexpr int kAheadB = 2;
  constexpr int kAheadA = std::is_same_v<Work, NoWork> ? 1 : 2;
  Fragment left[kK][kM];
  Fragment right[kK * kN];
#pragma unroll
  for (int i = -kAheadB; i < kK * kN; ++i) {
    if (i >= 0) {
#pragma unroll
      for (int m = 0; m < kM; ++m) {
        float* values = acc[m][i % kN].values;
        mma<BFloat16>(values, left[i / kN][m].pairs, right[i].pairs[0], right[i].pairs[1]);
        mma<BFloat16>(values + 4, left[i / kN][m].pairs, right[i].pairs[2], right[i].pairs[3]);
      }
    }
    if (const int next = i + kAheadA; next >= 0 && next < kK * kN && next % kN == 0) {
#pragma unroll
      for (int m = 0; m < kM; ++m) left[next / kN][m] = a(m, next / kN);
    }
    if (const int next = i + kAheadB; next < kK * kN) right[next] = b(next % kN, next / kN);
    if (i >= 0) interleaved(i);
  }
}

// The rows of one head in global memory, from some token to the end of its sequence.
template <class T>
struct HeadRows {
  T* data;
  int64_t stride;
  int rows;  // may be negative
  int cols;

  // `token` is the first, within the block's sequence.
  static __device__ HeadRows of_keys(const Matrix& matrix, const RowBlock& block, int token, int head,
                                     int head_dim) {
    return {matrix.at<T>(int64_t{block.seq_start} + token, head * head_dim), matrix.stride,
            block.seqlen - token, head_dim};
  }
  static __device__ HeadRows of_queries(const Matrix& matrix, RowBlock block, int token, int head,
                                        int head_dim) {
    block.seq_start = block.query_start;
    return of_keys(matrix, block, token, head, head_dim);
  }
};

// A row of a tile in shared memory. Its padding puts eight consecutive rows in different banks. Unlike a
// swizzle, padding leaves every fragment at a constant offset from one address, which saves registers.
template <int kHeadDim>
struct alignas(16) TileRow {
  BFloat16 values[kHeadDim + 8];
};

// Eight threads move each row in chunks of 16 bytes. Calls body(shared, global, valid) for this thread's
// chunks, where `valid` says whether `rows` has that chunk. The kThreads threads must be an aligned group.
template <int kRows, int kThreads, int kHeadDim, class Body>
__device__ __forceinline__ void for_each_chunk(TileRow<kHeadDim>* tile, const HeadRows<BFloat16>& rows,
                                               const Body& body) {
  constexpr int kPassRows = kThreads / 8;
  static_assert(kRows % kPassRows == 0);
  const int own_row = threadIdx.x % kThreads / 8;
  const int own_col = threadIdx.x % 8 * 8;
  BFloat16* global = rows.data + own_row * rows.stride + own_col;
#pragma unroll
  for (int row = 0; row < kRows; row += kPassRows, global += kPassRows * rows.stride) {
#pragma unroll
    for (int col = 0; col < kHeadDim; col += 64) {
      if (col + 64 > kHeadDim && col + own_col >= kHeadDim) continue;
      body(tile[own_row + row].values + own_col + col, global + col,
           row < rows.rows - own_row && col < rows.cols - own_col);
    }
  }
}

// Starts to copy kRows rows to a tile, with zeros where `from` has no row or no column.
template <int kRows, int kThreads, int kHeadDim>
__device__ __forceinline__ void load_tile(TileRow<kHeadDim>* tile, const HeadRows<BFloat16>& from) {
  for_each_chunk<kRows, kThreads>(tile, from, [](BFloat16* shared, const BFloat16* global, bool valid) {
    cp_async(shared_address(shared), global, valid);
  });
}

// Rounds a warp's accumulators and writes them to `to`. They pass through `staging` for the sake of wide
// stores.
template <int kM, int kN, int kHeadDim>
__device__ __forceinline__ void store_tile(const Accumulator (&acc)[kM][kN], TileRow<kHeadDim>* staging,
                                           const HeadRows<BFloat16>& to) {
  for_each_fragment(acc, [&](int m, int n) {
    const Fragment fragment = acc[m][n].rounded();
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      BFloat16* row = staging[m * kFragment + Accumulator::row(i)].values;
      *reinterpret_cast<uint32_t*>(row + n * kFragment + Accumulator::col(i)) = fragment.pairs[i / 2];
    }
  });
  __syncwarp();
  for_each_chunk<kM * kFragment, kWarpSize>(staging, to,
                                            [](const BFloat16* shared, BFloat16* global, bool valid) {
                                              const uint4 chunk = *reinterpret_cast<const uint4*>(shared);
                                              if (valid) *reinterpret_cast<uint4*>(global) = chunk;
                                            });
}

// Adds a warp's accumulators to `to`. Rows that it lacks must hold zeros. They go to its last row, because a
// predicate on an atomic becomes a branch.
template <int kM, int kN>
__device__ __forceinline__ void add_tile(const Accumulator (&acc)[kM][kN], const HeadRows<float>& to) {
  float* rows[kM][2];
  for_each_fragment(rows, [&](int m, int j) {
    const int row = smaller(m * kFragment + Accumulator::row(2 * j), to.rows - 1);
    rows[m][j] = to.data + row * to.stride + Accumulator::col(0);
  });
#pragma unroll
  for (int col = 0; col < kN * kFragment; col += 8) {
    if (col >= to.cols) break;
    for_each_fragment(rows, [&](int m, int j) {
      const float* pair = acc[m][col / kFragment].values + Accumulator::index(j, col / 8 % 2 * 2);
      atomic_add(rows[m][j] + col, pair[0]);
      atomic_add(rows[m][j] + col + 1, pair[1]);
    });
  }
}

enum class Operand { a, b };
// A GEMM reduces either over the columns of a tile, as in Q K^T, or over its rows, as in P V.
enum class Reduces { columns, rows };

// Returns an operand of warp_gemm that is read from a tile, starting at the column `first_col`.
template <Operand kOperand, Reduces kReduces, int kHeadDim>
__device__ __forceinline__ auto in_tile(const TileRow<kHeadDim>* tile, int first_col = 0) {
  constexpr bool kTransposed = kReduces == Reduces::rows;
  // The four 8 x 8 matrices of a fragment go down its rows first, or along its columns first.
  constexpr bool kRowsFirst = (kOperand == Operand::a) != kTransposed;
  const int matrix = WarpTeam::lane() / 8;
  const int row = WarpTeam::lane() % 8 + (kRowsFirst ? matrix % 2 : matrix / 2) * 8;
  const int col = first_col + (kRowsFirst ? matrix / 2 : matrix % 2) * 8;
  const uint32_t address = shared_address(tile[row].values + col);
  return [address](int outer, int k) {
    const int offset =
        (kTransposed ? k : outer) * sizeof(*tile) + (kTransposed ? outer : k) * sizeof(BFloat16);
    Fragment fragment;
    ldmatrix<kTransposed>(fragment.pairs, address + offset * kFragment);
    return fragment;
  };
}

// An A operand that a warp uses throughout a mainloop. It stays in registers, except for the first kParked of
// its kK columns of fragments, which are parked in shared memory. With all of a head of 128 in registers,
// ptxas has none left to load B ahead of its MMAs.
template <int kM, int kK, int kParked, int kWarps>
class ResidentOperand {
 public:
  struct NoParking {};
  using Parking =
      std::conditional_t<kParked == 0, NoParking, uint4[kWarps * larger(kParked, 1) * kM][kWarpSize]>;

  template <int kHeadDim>
  __device__ __forceinline__ ResidentOperand(const TileRow<kHeadDim>* tile, Parking& parking, int warp)
      : parked_(reinterpret_cast<uint4*>(&parking) + warp * kParked * kM * kWarpSize + WarpTeam::lane()) {
    const auto operand = in_tile<Operand::a, Reduces::columns>(tile);
    for_each_fragment(held_, [&](int m, int k) {
      held_[m][k] = operand(m, k);
      if (k < kParked) parked(m, k) = bit_cast<uint4>(held_[m][k]);
    });
  }

  __device__ __forceinline__ Fragment operator()(int m, int k) const {
    return k < kParked ? bit_cast<Fragment>(parked(m, k)) : held_[m][k];
  }

 private:
  __device__ uint4& parked(int m, int k) const { return parked_[(k * kM + m) * kWarpSize]; }

  uint4* parked_;
  Fragment held_[kM][kK];
};

inline __device__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

}  // namespace tigon::sm80
