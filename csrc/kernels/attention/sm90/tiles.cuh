// Shared-memory tiles of one attention head, their TMA pipelines, and the wgmma GEMMs between them.
#pragma once

#include "core/sm90.cuh"
#include "kernels/attention/tiled.cuh"
// The header of extended wgmma shapes must be included after that of the basic shapes.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace tigon::sm90 {

// Returns a TMA descriptor whose coordinates are (column within the head, token, head).
inline CUtensorMap head_tensor_map(const Matrix& matrix, int64_t head_dim, uint32_t box_rows) {
  return batched_tensor_map(matrix.block(0, 0, matrix.rows, head_dim), matrix.cols / head_dim, head_dim,
                            box_rows);
}

// The descriptors that load a tile of one head. TMA fills columns past the head's end with zeros, but slowly,
// so the tail of a head that just exceeds one box is loaded with a narrow box. Its rows keep the swizzle's
// pitch in shared memory.
struct TileMaps {
  static constexpr int kTailCols = kWgmmaK;
  CUtensorMap box;
  CUtensorMap tail;

  static constexpr bool has_tail(int64_t head_dim) {
    return head_dim > kBoxCols && head_dim <= kBoxCols + kTailCols;
  }
};

inline TileMaps tile_maps(const Matrix& matrix, int64_t head_dim, uint32_t rows) {
  TileMaps maps{.box = head_tensor_map(matrix, head_dim, rows)};
  if (!TileMaps::has_tail(head_dim)) return maps;
  const auto count = [](int64_t value) { return static_cast<uint64_t>(value); };
  maps.tail = encode_map(matrix.data, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                         {count(head_dim), count(matrix.rows), count(matrix.cols / head_dim)},
                         {matrix.stride * sizeof(BFloat16), head_dim * sizeof(BFloat16)},
                         {TileMaps::kTailCols, rows, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
  return maps;
}

// A wgmma operand in shared memory. K runs along its rows if it is K-major, and otherwise down its columns.
template <bool kKMajor, int kBoxBytes>
struct SmemOperand {
  static constexpr auto major = kKMajor ? gmma::Major::K : gmma::Major::MN;
  uint64_t descriptor;

  __device__ explicit SmemOperand(const char* start)
      : descriptor(smem_descriptor(start, kKMajor ? 16 : kBoxBytes)) {}

  __device__ uint64_t at(int step) const {
    const int bytes = kKMajor ? step / 4 * kBoxBytes + step % 4 * kWgmmaK * 2 : step * kWgmmaK * kBoxRowBytes;
    // The compiler would otherwise hoist every step's descriptor, and run out of uniform registers.
    uint32_t low = static_cast<uint32_t>(descriptor);
    asm volatile("add.u32 %0, %0, %1;" : "+r"(low) : "r"(bytes / 16));
    return (descriptor & 0xffffffff00000000U) | low;
  }
};

template <int kRows, int kCols>
struct Tile {
  static constexpr int kBoxes = (kCols + kBoxCols - 1) / kBoxCols;
  static constexpr int kBoxBytes = kRows * kBoxRowBytes;
  static constexpr bool kHasTail = TileMaps::has_tail(kCols);
  static constexpr int kLoadBytes =
      kBoxes * kBoxBytes - (kHasTail ? kRows * (kBoxCols - TileMaps::kTailCols) * 2 : 0);
  char boxes[kBoxes][kBoxBytes];

  __device__ void load(const TileMaps& maps, TransactionBarrier& barrier, int token, int head) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      load_box(kHasTail && box > 0 ? maps.tail : maps.box, barrier, boxes[box], box * kBoxCols, token, head);
  }

  __device__ auto k_major(int first_row = 0) const {
    return SmemOperand<true, kBoxBytes>(boxes[0] + first_row * kBoxRowBytes);
  }
  __device__ auto mn_major(int first_box = 0) const {
    return SmemOperand<false, kBoxBytes>(boxes[first_box]);
  }
};

// The full and empty barriers of a circular buffer of tiles that TMA fills.
template <int kStages>
struct TmaPipeline {
  TransactionBarrier full[kStages];
  Barrier empty[kStages];

  __device__ void init(int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(consumers);
    }
  }

  template <class T>
  __device__ void load_next(T (&tiles)[kStages], PipelineState<kStages>& pipe, const TileMaps& maps,
                            int token, int head) {
    empty[pipe.stage].wait(pipe.phase ^ 1);
    full[pipe.stage].arrive_and_expect_tx(T::kLoadBytes);
    tiles[pipe.stage].load(maps, full[pipe.stage], token, head);
    pipe.advance();
  }
};

template <gmma::Major kA, gmma::Major kB, class A, size_t... kIndex>
__device__ __forceinline__ void wgmma_step(float (&acc)[sizeof...(kIndex)], A a, uint64_t b, bool accumulate,
                                           std::index_sequence<kIndex...>) {
  constexpr int kCols = 2 * sizeof...(kIndex);
  const auto scale_out = accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero;
  if constexpr (std::is_pointer_v<A>) {
    using Mma = std::conditional_t<
        kCols == 64, gmma::MMA_64x64x16_F32BF16BF16_RS<kA, kB>,
        std::conditional_t<
            kCols == 72, gmma::MMA_64x72x16_F32BF16BF16_RS<kA, kB>,
            std::conditional_t<kCols == 80, gmma::MMA_64x80x16_F32BF16BF16_RS<kA, kB>,
                               std::conditional_t<kCols == 128, gmma::MMA_64x128x16_F32BF16BF16_RS<kA, kB>,
                                                  gmma::MMA_64x256x16_F32BF16BF16_RS<kA, kB>>>>>;
    Mma::fma(a[0], a[1], a[2], a[3], b, acc[kIndex]..., scale_out);
  } else {
    using Mma = std::conditional_t<kCols == 64, gmma::MMA_64x64x16_F32BF16BF16_SS<kA, kB>,
                                   gmma::MMA_64x128x16_F32BF16BF16_SS<kA, kB>>;
    Mma::fma(a, b, acc[kIndex]..., scale_out);
  }
}

// Issues acc = a x b over kK, with both operands in shared memory, and leaves the wgmma group open.
template <int kK, int kCount, class A, class B>
__device__ __forceinline__ void begin_gemm_ss(float (&acc)[kCount], A a, B b) {
  fence_registers(acc);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step * kWgmmaK < kK; ++step) {
    wgmma_step<A::major, B::major>(acc, a.at(step), b.at(step), step > 0, std::make_index_sequence<kCount>{});
  }
}

// Issues acc = a x b as one wgmma group.
template <int kK, int kCount, class A, class B>
__device__ __forceinline__ void gemm_ss(float (&acc)[kCount], A a, B b) {
  begin_gemm_ss<kK>(acc, a, b);
  cute::warpgroup_commit_batch();
}

// Issues acc += a x b as one wgmma group. `a` is an earlier accumulator, rounded to bf16 in registers.
template <int kCount, int kPairs, class B>
__device__ __forceinline__ void gemm_rs(float (&acc)[kCount], uint32_t (&a)[kPairs], B b) {
  fence_registers(a);
  fence_registers(acc);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kPairs / 4; ++step) {
    wgmma_step<gmma::Major::K, B::major>(acc, a + 4 * step, b.at(step), true,
                                         std::make_index_sequence<kCount>{});
  }
  cute::warpgroup_commit_batch();
}

// Waits until at most the kPending most recent wgmma groups are still in flight.
template <int kPending, int kCount>
__device__ __forceinline__ void wait_gemm(float (&acc)[kCount]) {
  cute::warpgroup_wait<kPending>();
  fence_registers(acc);
}

// Gives the consumer warpgroups turns to issue their GEMMs, so that one's softmax overlaps with another's
// GEMMs. A turn also sees what the previous warpgroup wrote to shared memory before it passed the turn on.
template <int kWarpgroups>
class PingPong {
 public:
  __device__ explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  __device__ ~PingPong() {
    if (warpgroup_ == 0) wait();
  }

  __device__ void wait() const { cutlass::arch::NamedBarrier::sync(2 * kWarpgroup, warpgroup_); }
  __device__ void pass() const {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroup, warpgroup_ + 1 == kWarpgroups ? 0 : warpgroup_ + 1);
  }

 private:
  int warpgroup_;
};

// These give the position of a thread's i-th accumulator within its warp's 16 rows.
inline __device__ int acc_row(int i) { return WarpTeam::lane() / 4 + i / 2 % 2 * 8; }
inline __device__ int acc_col(int i) { return i / 4 * 8 + WarpTeam::lane() % 4 * 2 + i % 2; }

// Applies the causal and sequence-length masks to a warp's scores, [queries, keys]. `query` and `key` are the
// first of each.
template <int kCount>
__device__ __forceinline__ void apply_mask(float (&scores)[kCount], bool causal, int query, int key,
                                           int seqlen) {
  if (key + 2 * kCount <= (causal ? query : seqlen)) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int end = causal ? query + acc_row(i) + 1 : seqlen;
    scores[i] = i / 4 * 8 + i % 2 < end - key - acc_col(0) ? scores[i] : -INFINITY;
  }
}

// Tells the producer that this warp has finished with a pipeline stage.
inline __device__ void release(Barrier& barrier) {
  if (WarpTeam::lane() == 0) barrier.arrive();
}

// Rounds a warp's accumulators to bf16 and stores the rows that `out` has, staging them in `box`. A TMA store
// would also overwrite rows of the next sequence.
template <int kCount>
__device__ __forceinline__ void store_warp_tile(const float (&acc)[kCount], char* box, const Matrix& out) {
  constexpr int kCols = 2 * kCount;
  const int lane = WarpTeam::lane();
#pragma unroll
  for (int first_col = 0; first_col < kCols; first_col += kBoxCols) {
    __syncwarp();
#pragma unroll
    for (int col = 0; col < kBoxCols; col += 16) {
      if (first_col + col >= kCols) continue;
      uint32_t pairs[4] = {};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int i = (first_col + col) / 2 + 2 * pair;
        if (i < kCount) pairs[pair] = narrow_pair(acc[i], acc[i + 1]);
      }
      stmatrix_x4(box, col, pairs);
    }
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < kWarpRows / 4; ++pass) {
      const int row = pass * 4 + lane / 8;
      const int col = first_col + lane % 8 * 8;
      if (row < out.rows && col < out.cols) {
        *reinterpret_cast<uint4*>(out.at<BFloat16>(row, col)) =
            *reinterpret_cast<uint4*>(swizzled(box, row, lane % 8 * 16));
      }
    }
  }
}

}  // namespace tigon::sm90
