// Helpers for Hopper's TMA and wgmma. Both work on TMA boxes, whose rows are 128 bytes long and use the
// 128-byte swizzle.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "core/tensor_map.cuh"

// ptxas serializes wgmmas that are in flight across a function call, and nvcc may not inline a large lambda.
#define TIGON_INLINE_LAMBDA __attribute__((always_inline))

namespace tigon::sm90 {

namespace gmma = cute::SM90::GMMA;

using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kWarpgroup = 128;
constexpr int kWarpRows = 16;  // a warp's strip: its share of a warpgroup's 64 rows
constexpr int kWgmmaK = 16;    // the K extent of one wgmma
constexpr int kBoxCols = kBoxRowBytes / sizeof(BFloat16);

// A position in a circular buffer of stages, with the phase parity that its barriers wait for.
template <int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    phase ^= 1;
  }
};

constexpr auto kLoadHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr uint16_t kClusterMask = 0b11;

inline __device__ void load_box(const CUtensorMap& map, TransactionBarrier& barrier, void* box, int col,
                                int row, int batch, bool multicast = false) {
  auto* address = reinterpret_cast<uint64_t*>(&barrier);
  if (multicast)
    return cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, address, kClusterMask, kLoadHint, box, col, row,
                                                  batch);
  cute::SM90_TMA_LOAD_3D::copy(&map, address, kLoadHint, box, col, row, batch);
}

inline __device__ char* swizzled(char* box, int row, int byte) {
  return box + row * kBoxRowBytes + (byte ^ (row % 8 * 16));
}

// Returns the wgmma descriptor of an operand that begins at `start`. Its fields are in units of 16 bytes, so
// adding to the descriptor advances the address. An MN-major operand continues in the next box, `box_bytes`
// further on.
inline __device__ uint64_t smem_descriptor(const void* start, int box_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kStrideOffset = uint64_t{8 * kBoxRowBytes / 16} << 32;
  return kSwizzle128 | kStrideOffset | uint64_t{static_cast<uint32_t>(box_bytes) / 16} << 16 |
         (cute::cast_smem_ptr_to_uint(start) & 0x3ffff) / 16;
}

// Issues one K step of a GEMM, which spans 32 bytes of K. A narrow MMA uses the first of the accumulators.
template <class Mma, int kCount>
__device__ __forceinline__ void issue_wgmma(uint64_t a, uint64_t b, bool accumulate, float (&acc)[kCount]) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) TIGON_INLINE_LAMBDA {
    Mma::fma(a, b, acc[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }
  (std::make_index_sequence<std::extent_v<typename Mma::CRegisters>>{});
}

// Stops the compiler from moving uses of these registers across the wait for a wgmma.
template <class T, int N>
__device__ __forceinline__ void fence_registers(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) cute::warpgroup_fence_operand(registers[i]);
}

// A warp holds its strip in wgmma's accumulator layout: of every 8 columns, a thread has two in row lane / 4,
// and then the same two in the row 8 below. The next functions move 16 columns of a strip, as four bf16 pairs
// for each thread, to and from a box that begins at the strip's first row.
inline __device__ cute::uint128_t& fragment_address(char* box, int col) {
  const int lane = WarpTeam::lane();
  return *reinterpret_cast<cute::uint128_t*>(swizzled(box, lane % 16, (col + lane / 16 * 8) * 2));
}

inline __device__ void stmatrix_x4(char* box, int col, const uint32_t* pairs) {
  cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3], fragment_address(box, col));
}

inline __device__ void ldmatrix_x4(char* box, int col, uint32_t* pairs) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(cute::cast_smem_ptr_to_uint(&fragment_address(box, col)))
               : "memory");
}

// Returns element i of an array of packed bf16 pairs.
inline __device__ float widen(const uint32_t* pairs, int i) {
  return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
}

template <int N>
__device__ __forceinline__ void narrow(const float* values, uint32_t (&pairs)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pairs[i] = narrow_pair(values[2 * i], values[2 * i + 1]);
}

}  // namespace tigon::sm90
