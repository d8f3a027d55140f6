// Tiles of one head in shared memory, and the products between them.
#pragma once

#include "core/sm90.cuh"
// The extended shapes need the basic ones first.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace tigon::sm90 {

constexpr float kLog2E = 1.44269504F;

// Heads are computed at one of these widths. The copy engine fills the columns past a head's size with zeros.
template <class Body>
auto with_width(int64_t head_size, const Body& body) {
  if (head_size <= 64) return body(cute::Int<64>{});
  if (head_size <= 80) return body(cute::Int<80>{});
  if (head_size <= 128) return body(cute::Int<128>{});
  return body(cute::Int<256>{});
}

// Coordinates are (column within the head, token, head).
inline CUtensorMap head_map(const Matrix& matrix, int64_t head_size, uint32_t box_rows) {
  return layered_map(matrix.block(0, 0, matrix.rows, head_size), matrix.cols / head_size, head_size,
                     box_rows);
}

// A wgmma operand. Its sum runs along the rows (K last) or down them.
template <bool kAlongRows, int kBoxBytes>
struct Operand {
  static constexpr auto major = kAlongRows ? gmma::Major::K : gmma::Major::MN;
  uint64_t first;

  __device__ explicit Operand(const char* start)
      : first(smem_descriptor(start, kAlongRows ? 16 : kBoxBytes)) {}

  __device__ uint64_t at(int step) const {
    const int bytes = kAlongRows ? step / 4 * kBoxBytes + step % 4 * kStep * 2 : step * kStep * kBoxRowBytes;
    return (first & 0xffffffff00000000U) | (static_cast<uint32_t>(first) + bytes / 16);
  }
};

template <int kRows, int kCols>
struct Tile {
  static constexpr int kBoxes = (kCols + kBoxCols - 1) / kBoxCols;
  static constexpr int kBoxBytes = kRows * kBoxRowBytes;
  char boxes[kBoxes][kBoxBytes];

  __device__ void load(const CUtensorMap& map, TransferBarrier& barrier, int token, int head) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) load_box(map, barrier, boxes[box], box * kBoxCols, token, head);
  }

  __device__ auto along_rows(int first_row = 0) const {
    return Operand<true, kBoxBytes>(boxes[0] + first_row * kBoxRowBytes);
  }
  __device__ auto down_rows(int first_box = 0) const { return Operand<false, kBoxBytes>(boxes[first_box]); }
};

// The barriers of a ring of tiles.
template <int kStages>
struct Ring {
  TransferBarrier full[kStages];
  Barrier empty[kStages];

  __device__ void init(int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(readers);
    }
  }

  template <class T>
  __device__ void send(T (&tiles)[kStages], PipelineState<kStages>& cursor, const CUtensorMap& map, int token,
                       int head) {
    empty[cursor.stage].wait(cursor.phase ^ 1);
    full[cursor.stage].arrive_and_expect_tx(sizeof(T));
    tiles[cursor.stage].load(map, full[cursor.stage], token, head);
    cursor.advance();
  }
};

template <gmma::Major kA, gmma::Major kB, class A, size_t... kIndex>
__device__ __forceinline__ void multiply_step(float (&sums)[sizeof...(kIndex)], A a, uint64_t b, bool adds,
                                              std::index_sequence<kIndex...>) {
  constexpr int kCols = 2 * sizeof...(kIndex);
  const auto keep = adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero;
  if constexpr (std::is_pointer_v<A>) {
    using Mma = std::conditional_t<
        kCols == 64, gmma::MMA_64x64x16_F32BF16BF16_RS<kA, kB>,
        std::conditional_t<kCols == 80, gmma::MMA_64x80x16_F32BF16BF16_RS<kA, kB>,
                           std::conditional_t<kCols == 128, gmma::MMA_64x128x16_F32BF16BF16_RS<kA, kB>,
                                              gmma::MMA_64x256x16_F32BF16BF16_RS<kA, kB>>>>;
    Mma::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]..., keep);
  } else {
    using Mma = std::conditional_t<kCols == 64, gmma::MMA_64x64x16_F32BF16BF16_SS<kA, kB>,
                                   gmma::MMA_64x128x16_F32BF16BF16_SS<kA, kB>>;
    Mma::fma(a, b, sums[kIndex]..., keep);
  }
}

// Starts sums = a x b over kDepth, as one group of products.
template <int kDepth, int kCount, class A, class B>
__device__ __forceinline__ void start_product(float (&sums)[kCount], A a, B b) {
  fence_registers(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDepth / kStep; ++step) {
    multiply_step<A::major, B::major>(sums, a.at(step), b.at(step), step > 0,
                                      std::make_index_sequence<kCount>{});
  }
  cute::warpgroup_commit_batch();
}

// Starts sums += a x b, where a is an earlier result, rounded.
template <int kCount, int kPairs, class B>
__device__ __forceinline__ void start_adding(float (&sums)[kCount], uint32_t (&a)[kPairs], B b) {
  fence_registers(a);
  fence_registers(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kPairs / 4; ++step) {
    multiply_step<gmma::Major::K, B::major>(sums, a + 4 * step, b.at(step), true,
                                            std::make_index_sequence<kCount>{});
  }
  cute::warpgroup_commit_batch();
}

// Waits until only the kLater groups that were started last may still run.
template <int kLater, int kCount>
__device__ __forceinline__ void finish(float (&sums)[kCount]) {
  cute::warpgroup_wait<kLater>();
  fence_registers(sums);
}

inline __device__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Where a thread's i-th sum lies in its warp's strip.
inline __device__ int row_of(int i) { return WarpTeam::lane() / 4 + i / 2 % 2 * 8; }
inline __device__ int column_of(int i) { return i / 4 * 8 + WarpTeam::lane() % 4 * 2 + i % 2; }

// Masks a strip of scores, [queries, keys], whose first query and key are given.
template <int kCount>
__device__ __forceinline__ void hide_keys(float (&scores)[kCount], bool causal, int query, int key,
                                          int length) {
  if (key + 2 * kCount <= (causal ? query : length)) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int end = causal ? query + row_of(i) + 1 : length;
    scores[i] = i / 4 * 8 + i % 2 < end - key - column_of(0) ? scores[i] : -INFINITY;
  }
}

inline __device__ void release(Barrier& barrier) {
  if (WarpTeam::lane() == 0) barrier.arrive();
}

// Rounds a warp's strip into the rows that `out` has. The copy engine would write the next sample's too.
template <int kCount>
__device__ __forceinline__ void store_strip(const float (&sums)[kCount], char* box, const Matrix& out) {
  constexpr int kCols = 2 * kCount;
  const int lane = WarpTeam::lane();
#pragma unroll
  for (int first = 0; first < kCols; first += kBoxCols) {
    __syncwarp();
#pragma unroll
    for (int col = 0; col < kBoxCols; col += 16) {
      if (first + col >= kCols) continue;
      uint32_t pairs[4];
      narrow(sums + (first + col) / 2, pairs);
      store_piece(box, col, pairs);
    }
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < kWarpRows / 4; ++pass) {
      const int row = pass * 4 + lane / 8;
      const int col = first + lane % 8 * 8;
      if (row < out.rows && col < out.cols) {
        *reinterpret_cast<uint4*>(out.at<BFloat16>(row, col)) =
            *reinterpret_cast<uint4*>(swizzled(box, row, lane % 8 * 16));
      }
    }
  }
}

}  // namespace tigon::sm90
